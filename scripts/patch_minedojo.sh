#!/bin/sh
# Fixes the Gradle plugins in MineDojo 0.1's build.gradle, whose path is the argument. It is idempotent.
# MixinGradle dcfaf61 is gone from JitPack; the replacement is that of MineDojo's pull request 137.
# The wheel's ForgeGradle fork fetches over plain http; the replacement is that of MineDojo's main branch.
set -eu
sponge="maven { url 'https://repo.spongepowered.org/repository/maven-public/' }"
sed -i \
    -e "\|$sponge|d" \
    -e "/^ *mavenCentral()/a\\        $sponge" \
    -e "s|com.github.SpongePowered:MixinGradle:dcfaf61|org.spongepowered:mixingradle:0.6-SNAPSHOT|" \
    -e "s|com.github.brandonhoughton:forgegradle|com.github.yunfanjiang:ForgeGradle|I" \
    "$1"
