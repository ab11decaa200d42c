"""Quantised forms of the benchmark models, as publishers and ONNX Runtime's quantisers write them."""

import logging
import shutil
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from . import suite
from .inputs import images, tokens

CALIBRATION_IMAGES = 4


@dataclass(frozen=True)
class Pair:
    quantised: suite.Case
    original: suite.Case

    def sample(self, seed):
        """Other inputs, which calibration has not seen."""
        seed += CALIBRATION_IMAGES + 1
        if self.original.name == "minilm":
            return tokens(1, suite.TOKENS, seed)
        make = _spectrogram if self.original.name == "whisper" else images
        return {name: make(shape, seed) for name, shape in self.original.shapes.items()}


def _download(repository, file, original, path):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, file), path)


def _calibrated(format, activations, original, path):
    from onnxruntime import quantization

    ((name, shape),) = original.shapes.items()
    samples = ({name: images(shape, seed)} for seed in range(1, CALIBRATION_IMAGES + 1))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self):
            return next(samples, None)

    quantization.quantize_static(
        original.path,
        path,
        Reader(),
        quant_format=quantization.QuantFormat[format],
        activation_type=quantization.QuantType[activations],
        per_channel=True,
    )


def _four_bits(accuracy_level, original, path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    logging.disable(logging.INFO)
    quantiser = MatMulNBitsQuantizer(
        onnx.load(original.path), block_size=32, is_symmetric=True, accuracy_level=accuracy_level
    )
    quantiser.process()
    onnx.save(quantiser.model.model, path)


# Each model's float original, and what writes its file.
MODELS = {
    "minilm_int8": ("minilm", partial(_download, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")),
    "whisper_int8": ("whisper", partial(_download, "Xenova/whisper-tiny", "onnx/encoder_model_quantized.onnx")),
    "resnet50_qdq": ("resnet50", partial(_calibrated, "QDQ", "QInt8")),
    "resnet50_qop": ("resnet50", partial(_calibrated, "QOperator", "QUInt8")),
    "mobilenetv2_qdq": ("mobilenetv2", partial(_calibrated, "QDQ", "QInt8")),
    "mobilenetv2_qop": ("mobilenetv2", partial(_calibrated, "QOperator", "QUInt8")),
    "minilm_int4": ("minilm", partial(_four_bits, None)),
}
EXTRA = {
    "minilm_int4_level4": ("minilm", partial(_four_bits, 4)),
    "odd_resnet_qdq": ("odd_resnet", partial(_calibrated, "QDQ", "QUInt8")),
    "odd_mobilenet_qdq": ("odd_mobilenet", partial(_calibrated, "QDQ", "QUInt8")),
    "odd_vit_qdq": ("odd_vit", partial(_calibrated, "QDQ", "QUInt8")),
}


def pair(name):
    """The model and its original, built if the cache lacks them."""
    source, write = (MODELS | EXTRA)[name]
    original = _whisper() if source == "whisper" else suite.case(source)
    return Pair(suite.Case(name, _cached(name, partial(write, original)), original.inputs), original)


def _whisper():
    path = _cached("whisper", partial(_download, "Xenova/whisper-tiny", "onnx/encoder_model.onnx", None))
    return suite.Case("whisper", path, {"input_features": _spectrogram((1, 80, 3000), seed=0)})


def _spectrogram(shape, seed):
    """Whisper's log-mel features lie from about -1 to 1."""
    return np.clip(0.4 * images((1, *shape), seed)[0], -1, 1)


def _cached(name, write):
    path = suite.FOLDER / f"{name}.onnx"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=suite.FOLDER) as folder:
            write(draft := Path(folder) / path.name)
            draft.replace(path)
    return path
