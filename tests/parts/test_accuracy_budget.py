"""A quantized model in several parts gets more bits until the whole keeps enough of its answers."""

import pytest

from tests import decoders


@pytest.mark.slow
def test_an_int4_decoder_gets_8_bit_weights_until_enough_tokens_stay_the_same(cli, tmp_path):
    path = decoders.save(tmp_path, decoders.llama(layers=1))["decoder"]
    model = (f"model.onnx={path}", "generation.max_length=32", "generation.max_new_tokens=12", "generation.max_batch=1")
    overrides = (*model, "precision=int4", "stages=[verify]")
    cli(*overrides, "calibration.search_trials=0").refused("do not generate what the source model does", code=4)
    run = cli(*overrides).ok()
    assert run["verify"]["graph"]["agreement"] >= 0.95
    assert "built again with model.parts.decoder.verify.rms_error=" in run.notes
    assert run.record["parts"]["decoder"]["stages"]["build"]["weights"]["int8"] > 0
