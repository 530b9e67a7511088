"""The arena's actor classes, in ZDoom's DECORATE language, with the sprites that ViZDoom ships."""

# Editor numbers, by which a map refers to an actor class.
PLAYER = 1
STATIC_TARGETS = {"creature": 20001, "barrel": 20002, "tree": 20003}
# A decoy looks the same as the target of its name, but a shot passes through it.
STATIC_DECOYS = {name: editor_number + 10 for name, editor_number in STATIC_TARGETS.items()}
SPIDER = 20020
TAME_CREATURE = 20021
DISTRACTORS = (20030, 20031, 20032, 20033)

# Doom map units per Minecraft block.
UNITS_PER_BLOCK = 32
MELEE_RANGE = 4 * UNITS_PER_BLOCK

# A static actor has no AI, so a layout looks the same at every step, but the engine still counts hits on it.
_STATIC_TEMPLATE = """
ACTOR Target{name} : Cacodemon {target}
{{
    PainChance 0
    Scale {scale}
    States
    {{
    Spawn:
    See:
        {sprite} A -1
        Stop
    }}
}}
ACTOR Decoy{name} : Target{name} {decoy} {{ -SHOOTABLE }}
"""
_DISTRACTOR_TEMPLATE = """
ACTOR Distractor{sprite} {editor_number}
{{
    Health 8
    Radius 20
    Height 56
    Speed 4
    Monster
    -COUNTKILL
    States
    {{
    Spawn:
        {sprite} AABB 4 A_Wander
        Loop
    }}
}}
"""
_ENCOUNTER_DEFINITIONS = f"""
ACTOR TargetSpider {SPIDER}
{{
    Health 20
    Radius 36
    Height 56
    Mass 1000
    Speed 12
    Scale 1.2
    Monster
    +LOOKALLAROUND
    States
    {{
    Spawn:
        BSPI A 1 A_Look
        Loop
    See:
        BSPI AABBCCDDEEFF 4 A_Chase
        Loop
    Melee:
        BSPI G 10 A_FaceTarget
        BSPI H 10 A_CustomMeleeAttack(34)
        Goto See
    }}
}}
ACTOR TargetTame {TAME_CREATURE}
{{
    Radius 30
    Height 56
    Speed 3
    Mass 1000
    Monster
    +NODAMAGE
    +NOBLOOD
    States
    {{
    Spawn:
        SARG ABCD 4 A_Wander
        SARG A 0 A_LookEx(0, 0, {6 * UNITS_PER_BLOCK}, 0, 360, "See")
        Loop
    See:
        SARG AABBCCDD 4 A_Chase
        Loop
    }}
}}
ACTOR Sword : Weapon
{{
    Weapon.SelectionOrder 1
    +WEAPON.MELEEWEAPON
    +WEAPON.NOALERT
    States
    {{
    Select:
        PUNG A 0 A_Raise
        Loop
    Deselect:
        PUNG A 0 A_Lower
        Loop
    Ready:
        PUNG A 1 A_WeaponReady
        Loop
    Fire:
        PUNG A 2 A_CustomPunch(4, true, CPF_NOTURN, "BulletPuff", {MELEE_RANGE})
        Goto Ready
    }}
}}
"""


def _build_decorate_source() -> str:
    definitions = []
    for name, sprite, scale in (("creature", "HEAD", 1), ("barrel", "BAR1", 2), ("tree", "TRE2", 0.7)):
        definition = _STATIC_TEMPLATE.format(
            name=name, target=STATIC_TARGETS[name], decoy=STATIC_DECOYS[name], sprite=sprite, scale=scale
        )
        definitions.append(definition)
    for editor_number, sprite in zip(DISTRACTORS, ("SARG", "TROO", "POSS", "SKUL"), strict=True):
        definitions.append(_DISTRACTOR_TEMPLATE.format(editor_number=editor_number, sprite=sprite))
    return "".join([*definitions, _ENCOUNTER_DEFINITIONS])


DECORATE_SOURCE = _build_decorate_source()
