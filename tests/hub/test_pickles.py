"""A pickled result has its figures and can be saved, but holds the user's data in no form."""

import io
import pickle

import pytest
import torch

import xnnquant
from tests.hub import picture_families
from tests.hub.kit import byte_tokenizer, quantized, tiny_model
from tests.hub.test_held_out import letters
from tests.hub.test_pictures import photo
from tests.hub.test_speech import RATE, model, noise, processor  # noqa: F401
from xnnquant.hub.speech import clips


def pickled_tensors(result):
    found = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, item):
            if isinstance(item, torch.Tensor):
                found.append(item)

    Pickler(io.BytesIO()).dump(result)
    return found


def any_are_equal(tensors, others):
    """But for their shapes and for rounding."""
    pairs = [(a.flatten(), b.flatten()) for a in tensors for b in others if a.numel() == b.numel()]
    return any(torch.allclose(a.float(), b.float(), atol=1e-4) for a, b in pairs)


def opened_again(result, folder):
    opened = pickle.loads(pickle.dumps(result))
    opened.save(folder)
    assert (folder / "model.pte").read_bytes() == result.to_pte()
    assert str(opened.report) == str(result.report)
    return opened


@pytest.mark.slow
def test_a_language_model_holds_no_text(tmp_path):
    document, tokenizer = letters(2000), byte_tokenizer()
    result = quantized(tiny_model(), calibration=[document])
    tensors = pickled_tensors(result)
    texts = [each.flatten()[:4] for each in tensors if each.dtype == torch.int64 and each.numel() >= 4]
    assert not [each for each in texts if tokenizer.decode(each.clamp(0, 255)) in document]
    assert not any_are_equal(tensors, [script.log_probabilities for script in result._scripts])
    assert document[:20].encode() not in pickle.dumps(result)
    assert opened_again(result, tmp_path).generate("Hi", 4) == result.generate("Hi", 4)


@pytest.mark.slow
def test_a_speech_model_holds_no_recording(model, processor, tmp_path):  # noqa: F811
    recordings = [noise(RATE, seed) for seed in range(4)]
    result = xnnquant.quantize_speech_model(model, processor, calibration=recordings)
    features = [clips.features_of(processor.feature_extractor, each) for each in recordings]
    heard = [model.model.encoder(each).last_hidden_state for each in features]
    assert any_are_equal([script.sample.heard for script in result._scripts], heard)
    assert not any_are_equal(pickled_tensors(result), [*recordings, *features, *heard])
    assert opened_again(result, tmp_path).transcribe(recordings[0]) == result.transcribe(recordings[0])


@pytest.mark.slow
def test_a_model_with_pictures_holds_none(tmp_path):
    photos = [photo(number) for number in range(100, 106)]
    result = xnnquant.quantize_language_model(*picture_families.smolvlm(), images=True, calibration=photos, context=96)
    pictures = [result._runner.frame.around(each) for each in photos]
    scored = [script.sample for script in result._scripts]
    assert any_are_equal([each.picture for each in scored], pictures)
    assert not any_are_equal(pickled_tensors(result), [*pictures, *(each.features for each in scored)])
    opened_again(result, tmp_path)
