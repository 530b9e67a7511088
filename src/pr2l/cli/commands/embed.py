"""`pr2l embed`."""

from pr2l.cli.options import parse_options
from pr2l.cli.parser import ConfigParser, add_device_options
from pr2l.data import FeatureStore, TrajectoryStore
from pr2l.data.embedding import embed_trajectories, resolve_frame_stride
from pr2l.encoders import Encoder, FeatureExtractor, Readout
from pr2l.errors import require
from pr2l.runtime.launch import launch_ranks

_SECTIONS = {
    "encoder": "model.encoder",
    "readout": "model.readout",
    "prompt": "model.prompt",
    "phrases": "model.phrases",
    "action_chunk_size": "model.action_chunk_size",
    "frame_stride": "data.frame_stride",
    "trajectories": "data.trajectories",
    "out": "data.features",
}


def _create_parser() -> ConfigParser:
    parser = ConfigParser(
        prog="pr2l embed",
        description="Encode trajectories, and store their features. Repeat the command to resume.",
    )
    add_device_options(parser)
    parser.add_argument("--encoder", type=Encoder, required=True, help="Use this frozen encoder.")
    parser.add_argument("--readout", type=Readout, help="Select and pool the encoder's tokens in this way.")
    parser.add_argument(
        "--prompt",
        type=str | list[str] | None,
        help="Give this prompt template to the encoder. A list of them gives one store, for one policy.",
    )
    parser.add_argument(
        "--phrases", type=dict[str, str] | None, help="Fill the prompt's {name} fields with these values."
    )
    parser.add_argument(
        "--prompts", type=str, nargs="+", help="Encode several prompts with one pass of the vision tower."
    )
    parser.add_argument(
        "--action_chunk_size",
        type=int,
        default=1,
        help="Encode only the observations at which a policy with chunks of this size calls the encoder.",
    )
    parser.add_argument(
        "--frame_stride",
        type=int | None,
        help="Encode one observation in this many steps. It must divide --action_chunk_size, its default.",
    )
    parser.add_argument(
        "--trajectories", type=str, required=True, help="Read the trajectories from this directory."
    )
    parser.add_argument(
        "--out",
        type=str | None,
        help="Write the features to this directory. By default they are stored with the trajectories, "
        "where fit finds them.",
    )
    return parser


def run_command(arguments: list[str]) -> None:
    """Write one feature store for `--prompt`, or one for each of `--prompts`."""
    options = parse_options(_create_parser(), arguments[1:], _SECTIONS)
    prompts = list(dict.fromkeys(options.prompts)) if options.prompts else [options.prompt]
    if len(prompts) > 1:
        require(not options.out, "each of --prompts needs its own directory, so set --out to null")
        require(
            options.encoder.reads_prompt, "--prompts has several values, but this encoder reads no prompt"
        )
    frame_stride = resolve_frame_stride(options.frame_stride, options.action_chunk_size, options.encoder)
    trajectories = TrajectoryStore(options.trajectories)
    ranks = launch_ranks(options.devices, options.num_nodes)
    options.encoder.set_default_device(ranks.device)
    feature_extractors = [
        FeatureExtractor(options.encoder, prompt, options.readout, options.phrases) for prompt in prompts
    ]
    jobs = [
        (extractor, FeatureStore.locate(options.out, trajectories, extractor, ranks, frame_stride))
        for extractor in feature_extractors
    ]
    embed_trajectories(trajectories, jobs, ranks)
    if ranks.is_global_zero:
        for feature_extractor, store in jobs:
            templates = feature_extractor.templates
            suffix = f" for {', '.join(map(repr, templates))}" if any(templates) else ""
            print(f"{store.directory} contains the features of {len(store):,} trajectories{suffix}.")
