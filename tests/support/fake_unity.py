"""A fake of AI2-THOR's Unity player, which the real client starts and communicates with over HTTP.

The scene `FloorPlanN` is the house's task for seed N. The fake replies in Unity's formats, appends each
command to `unity.jsonl`, and exits with status 3 if a file named `crash` exists.
"""

import http.client
import json
import os
from pathlib import Path

import numpy as np

from pr2l.envs.alfred.household import Action
from pr2l.envs.alfred.vocabulary import CLASSES, SLICED_SUFFIX
from pr2l.envs.house.household import CAMERA_HEIGHT, FIELD_OF_VIEW, HouseChores

IMAGE_SIZE = 300
# The height of the agent's origin above the floor.
AGENT_ORIGIN_HEIGHT = 0.901
MOVE_COMMANDS = {"MoveAhead", "RotateLeft", "RotateRight"}
INTERACTION_COMMANDS = {action.name for action in Action if action.needs_mask}
# These commands succeed without changing the scene.
NO_OP_COMMANDS = {
    "Initialize",
    "SetObjectToggles",
    "SetStateOfAllObjects",
    "SetObjectPoses",
    "CleanObject",
    "Pass",
}
BOUNDARY = "edge"


def create_house_env(image_size):
    return HouseChores("test", rooms=1, image_size=image_size)


def convert_to_thor_id(house_id):
    """Return the id in AI2-THOR's format, in which slices and basins are parts of another object."""
    class_name, number = house_id.split("|")
    coordinates = f"+{number}|+00.90|-01.00"
    if class_name == "SinkBasin":
        return f"Sink|{coordinates}|SinkBasin"
    if class_name.endswith(SLICED_SUFFIX):
        return f"{class_name.removesuffix(SLICED_SUFFIX)}|{coordinates}|{class_name}_1"
    return f"{class_name}|{coordinates}"


def encode_depth(depth):
    """Return Unity's depth image, in which three bytes span ten meters."""
    quantized = (depth.clip(0, 9.9) / 10 * 256**3).astype(int)
    return (quantized[..., None] >> np.array([16, 8, 0])) & 255


class FakePlayer:
    def __init__(self):
        self.env = create_house_env(IMAGE_SIZE)
        self.env.reset(seed=0)
        self.succeeded = True
        self.error_code = ""
        self.renders_depth_and_ids = False
        self.agent_y = AGENT_ORIGIN_HEIGHT

    def execute_command(self, command):
        action_name = command["action"]
        self.succeeded = True
        self.error_code = ""
        if action_name == "Reset":
            self.env.reset(seed=int(command["sceneName"].removeprefix("FloorPlan").removesuffix("_physics")))
            self.renders_depth_and_ids = False
        elif action_name == "TeleportFull":
            assert {"x", "y", "z"} <= command.keys()
            assert "y" in command["rotation"]
            self.env.pitch = round(command["horizon"])
            self.agent_y = command["y"]
        elif action_name in MOVE_COMMANDS:
            self.succeeded = self.env.move(Action[action_name])
        elif action_name in INTERACTION_COMMANDS:
            self.succeeded = self._execute_interaction(Action[action_name], command)
        elif action_name not in NO_OP_COMMANDS:
            self.succeeded = False
            self.error_code = "InvalidAction"
        if command.get("renderDepthImage") and command["renderObjectImage"]:
            self.renders_depth_and_ids = True
        self.env.view = self.env.look()

    def _execute_interaction(self, action, command):
        states = self.env.objects()
        house_ids = {convert_to_thor_id(house_id): house_id for house_id in states}
        target_id = house_ids[command["objectId"]]
        if action == Action.PutObject:
            assert states[target_id].is_held
            target_id = house_ids[command["receptacleObjectId"]]
        return self.env.interact(action, target_id)

    def _describe_objects(self):
        visible_ids = {self.env.view.ids[index] for index in np.unique(self.env.view.instances)}
        states = self.env.objects().items()
        return [
            {
                "objectId": convert_to_thor_id(house_id),
                "objectType": scene_object.object_type,
                "position": dict(zip("xzy", scene_object.position.tolist(), strict=True)),
                "visible": house_id in visible_ids,
                "pickupable": state.is_portable,
                "receptacle": bool(scene_object.slots),
                "receptacleObjectIds": [*map(convert_to_thor_id, state.contents)]
                if scene_object.slots
                else None,
                "openable": scene_object.has_door,
                "isOpen": scene_object.is_open,
                "toggleable": scene_object.is_toggleable,
                "isToggled": scene_object.is_on,
                "sliceable": False,
                "dirtyable": state.is_portable,
                "isDirty": True,
            }
            for scene_object, (house_id, state) in zip(self.env.scene_objects, states, strict=True)
        ]

    def create_event(self):
        """Return the agent's metadata, and the images by their form field names."""
        view = self.env.view
        held_ids = [
            convert_to_thor_id(house_id) for house_id, state in self.env.objects().items() if state.is_held
        ]
        # The view's last instance is the held object.
        instance_names = [convert_to_thor_id(house_id) if house_id else "Wall" for house_id in view.ids[:-1]]
        instance_names.append(held_ids[0] if held_ids else CLASSES[0])
        colors = [[index, 255 - index, index // 2] for index in range(len(instance_names))]
        x, z = self.env.position
        metadata = {
            "screenWidth": IMAGE_SIZE,
            "screenHeight": IMAGE_SIZE,
            "lastActionSuccess": self.succeeded,
            "errorCode": self.error_code,
            "errorMessage": self.error_code,
            "agent": {
                "position": {"x": x, "y": self.agent_y, "z": z},
                "rotation": {"x": 0.0, "y": -90.0 * self.env.quarter_turns % 360, "z": 0.0},
                "cameraHorizon": self.env.pitch + 1e-5,
            },
            "cameraPosition": {"x": x, "y": self.agent_y - AGENT_ORIGIN_HEIGHT + CAMERA_HEIGHT, "z": z},
            "fov": FIELD_OF_VIEW,
            "objects": self._describe_objects(),
            "inventoryObjects": [{"objectId": object_id} for object_id in held_ids],
            "colors": [
                {"name": name, "color": rgb} for name, rgb in zip(instance_names, colors, strict=True)
            ],
            "colorBounds": [
                {"color": colors[index], "bounds": [0, 0, 1, 1]} for index in np.unique(view.instances)
            ],
            "thirdPartyCameras": None,
        }
        images = {"image": view.rgb}
        if self.renders_depth_and_ids:
            images["image_depth"] = encode_depth(view.depth)
            images["image_ids"] = np.array(colors, np.uint8)[view.instances]
        return metadata, images


def encode_form_part(content_type, disposition, body):
    headers = f"Content-Type: {content_type}\r\nContent-disposition: form-data; {disposition}"
    return f"\r\n--{BOUNDARY}\r\n{headers}\r\n\r\n".encode() + body


def encode_multipart_form(text_fields, images):
    parts = []
    for name, text in text_fields.items():
        parts.append(encode_form_part('text/plain; charset="utf-8"', f'name="{name}"', text.encode()))
    for name, image in images.items():
        # Unity sends the bottom row first.
        body = image[::-1].astype(np.uint8).tobytes()
        disposition = f'name="{name}"; filename="{name}.dat"'
        parts.append(encode_form_part("application/octet-stream", disposition, body))
    return b"".join(parts) + f"\r\n--{BOUNDARY}--\r\n".encode()


def main():
    player = FakePlayer()
    command = {"sequenceId": 0}
    connection = http.client.HTTPConnection(os.environ["AI2THOR_HOST"], int(os.environ["AI2THOR_PORT"]))
    headers = {"Content-Type": f'multipart/form-data; boundary="{BOUNDARY}"'}
    while True:
        agent_metadata, images = player.create_event()
        metadata = {"agents": [agent_metadata], "activeAgentId": 0, "sequenceId": command["sequenceId"]}
        text_fields = {"metadata": json.dumps(metadata), "token": os.environ["AI2THOR_CLIENT_TOKEN"]}
        connection.request("POST", "/train", encode_multipart_form(text_fields, images), headers)
        command = json.loads(connection.getresponse().read())
        if "action" not in command:
            return
        with Path("unity.jsonl").open("a") as log_file:
            print(json.dumps(command), file=log_file)
        if Path("crash").exists():
            os._exit(3)
        player.execute_command(command)


if __name__ == "__main__":
    main()
