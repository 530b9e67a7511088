import pytest
import torch

from pr2l.errors import InputError
from pr2l.policies import CNNPolicy, PolicyShape, TextGatedCNNPolicy, TextGatedPolicy


def create_shape(tokens, width, is_pixels=False):
    return PolicyShape(tokens, width, is_pixels, extras=0, action_counts=[2])


def test_summary_is_the_product_of_the_image_mean_and_the_last_valid_token():
    policy = TextGatedPolicy(create_shape(4, 6))
    tokens = torch.randn(2, 4, 6)
    tokens[1, 3] = torch.nan
    mask = torch.tensor([[True, True, True, True], [True, True, True, False]])
    image_means = torch.stack([tokens[0, :3].mean(dim=0), tokens[1, :2].mean(dim=0)])
    text_tokens = torch.stack([tokens[0, 3], tokens[1, 2]])
    expected = policy.image_projection(image_means) * policy.text_projection(text_tokens)
    torch.testing.assert_close(policy.summarise(tokens, mask), expected)


def test_cnn_summary_is_the_gated_summary_of_the_plain_cnn():
    policy = TextGatedCNNPolicy(create_shape(37, 120), channels=4)
    plain_policy = CNNPolicy(create_shape(36, 108, is_pixels=True), channels=4)
    plain_policy.network = policy.network
    pixels = torch.randint(256, (2, 36, 108), dtype=torch.uint8)
    text_tokens = torch.randn(2, 1, 120)
    tokens = torch.cat([torch.nn.functional.pad(pixels.float(), (0, 12)), text_tokens], dim=1)
    mask = torch.ones(2, 37, dtype=torch.bool)
    expected = plain_policy.summarise(pixels, mask[:, :36]) * policy.text_projection(text_tokens[:, 0])
    torch.testing.assert_close(policy.summarise(tokens, mask), expected)


@pytest.mark.parametrize(
    ("policy_class", "shape"),
    [
        (TextGatedPolicy, create_shape(1, 768)),
        (TextGatedPolicy, create_shape(64, 192, is_pixels=True)),
        (TextGatedCNNPolicy, create_shape(1025, 768)),
    ],
)
def test_tokens_of_another_encoder_are_rejected(policy_class, shape):
    with pytest.raises(InputError, match="WithText"):
        policy_class(shape)
