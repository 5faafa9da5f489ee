import pytest
from jax.sharding import PartitionSpec

from horizonlm_base.errors import UserError
from configs.schema import MeshConfig, ShardingConfig
from sharding.mesh import make_mesh
from sharding.rules import parameter_shardings

SHAPES = {"layers/mlp/up/kernel": (3, 8, 16), "norm/scale": (6,)}


def shardings(*rules, default=()):
    config = ShardingConfig(rules=list(rules), default=list(default))
    return parameter_shardings(SHAPES, config, make_mesh(MeshConfig(data_axis_size=2)))


def test_the_free_axis_takes_the_remaining_devices():
    assert make_mesh(MeshConfig(data_axis_size=2)).devices.shape == (2, 4, 1, 1, 1)
    free_data = MeshConfig(data_axis_size=-1, fsdp_axis_size=1, tensor_axis_size=2)
    assert dict(make_mesh(free_data).shape) == {"data": 4, "fsdp": 1, "expert": 1, "sequence": 1, "tensor": 2}
    with pytest.raises(UserError, match="do not fit 8 device"):
        make_mesh(MeshConfig(data_axis_size=3))


def test_the_first_matching_rule_wins_and_the_rest_get_the_default():
    found = shardings(
        {"pattern": "mlp", "spec": [None, None, ["data", "fsdp"]]},
        {"pattern": "kernel", "spec": [None, "fsdp"]},
        {"pattern": "absent", "spec": ["fsdp"], "optional": True},
        default=["data"],
    )
    assert found["layers/mlp/up/kernel"].shard_shape((3, 8, 16)) == (3, 8, 2)
    assert found["norm/scale"].spec == PartitionSpec("data")


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"pattern": "attn", "spec": []}, "'attn' matches no parameter"),
        ({"pattern": "norm", "spec": ["fdsp"]}, "norm/scale.*no axis 'fdsp'.*Did you mean fsdp"),
        ({"pattern": "norm", "spec": ["fsdp"]}, "norm/scale.*6 does not divide into 4"),
        ({"pattern": "norm", "spec": [None, "data"]}, "norm/scale.*more entries"),
        ({"pattern": "mlp", "spec": [None, "fsdp", "fsdp"]}, "only once"),
    ],
)
def test_a_bad_rule_names_the_parameter(rule, message):
    with pytest.raises(UserError, match=message):
        shardings(rule)
