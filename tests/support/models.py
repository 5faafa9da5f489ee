"""Our decoder on a stored model."""

import jax
import jax.numpy as jnp
import numpy as np

from horizonlm_store.stored_model import open_model
from models.decoder import Decoder
from models.token_layout import TokenLayout
from models.weights import load_arrays
from tests.support import peer


def load_folder(folder):
    stored, device = open_model(str(folder)), jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    shapes = stored.architecture.parameter_shapes()
    types = {path: jax.ShapeDtypeStruct(shape, jnp.float32, sharding=device) for path, shape in shapes.items()}
    return Decoder(stored.architecture), load_arrays(stored.weights(), types)


def our_logits(folder, tokens=peer.TOKENS, positions=peer.POSITIONS):
    model, params = load_folder(folder)
    layout = TokenLayout.unpacked(*tokens.shape)._replace(positions=positions)
    return np.asarray(jax.jit(model)(params, tokens, layout))
