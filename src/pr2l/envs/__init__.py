"""Environments. Importing this package registers the Gymnasium ids that start with `pr2l/`."""

import gymnasium

gymnasium.register("pr2l/ArenaSpot-v0", entry_point="pr2l.envs.arena.spot:ArenaSpot")
gymnasium.register("pr2l/HouseObjectNav-v0", entry_point="pr2l.envs.house.objectnav:HouseObjectNav")
gymnasium.register("pr2l/HabitatObjectNav-v0", entry_point="pr2l.envs.habitat.objectnav:HabitatObjectNav")
gymnasium.register("pr2l/ArenaDecoys-v0", entry_point="pr2l.envs.arena.spot:ArenaDecoys")
gymnasium.register("pr2l/ArenaFight-v0", entry_point="pr2l.envs.arena.encounters:ArenaFight")
gymnasium.register("pr2l/ArenaApproach-v0", entry_point="pr2l.envs.arena.encounters:ArenaApproach")
gymnasium.register("pr2l/MineDojo-v0", entry_point="pr2l.envs.minecraft.tasks:MineDojoTask")
gymnasium.register("pr2l/BabyAI-v0", entry_point="pr2l.envs.babyai:BabyAI")
gymnasium.register("pr2l/Showroom-v0", entry_point="pr2l.envs.house.showroom:Showroom")
gymnasium.register("pr2l/HouseObjectChoice-v0", entry_point="pr2l.envs.house.object_choice:ObjectChoice")
gymnasium.register("pr2l/HouseChores-v0", entry_point="pr2l.envs.house.household:HouseChores")
gymnasium.register("pr2l/Alfred-v0", entry_point="pr2l.envs.alfred.thor:AlfredThor")
gymnasium.register("pr2l/MineDojoPlay-v0", entry_point="pr2l.envs.minecraft.open_ended:MineDojoPlay")
gymnasium.register("pr2l/MetaWorld-v0", entry_point="pr2l.envs.metaworld.environment:MetaWorld")
gymnasium.register("pr2l/PointReach-v0", entry_point="pr2l.envs.reach:PointReach")
