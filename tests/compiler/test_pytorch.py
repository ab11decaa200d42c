"""PyTorch's tensors, exported programs and `torch.compile`, against eager PyTorch."""

import numpy as np
import pytest

from sketchfuse.compiler import compile, jit
from sketchfuse.ir import UserError
from sketchfuse.runtime import load

torch = pytest.importorskip("torch", reason="no PyTorch; install it with `pip install '.[torch]'`")
nn, same = torch.nn, torch.testing.assert_close


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture
def builds(monkeypatch):
    from sketchfuse.compiler.jitting import torch_backend

    graphs, build = [], torch_backend.loaded
    monkeypatch.setattr(torch_backend, "loaded", lambda new, *rest: graphs.extend(new) or build(new, *rest))
    return graphs


def test_tensors_in_give_tensors_out():
    @jit
    def function(x, total):
        total += x.sum(0).astype(total.dtype)
        return np.maximum(x, x[0])

    for dtype in (torch.float32, torch.bfloat16):
        x, total = torch.randn(1, 5, dtype=dtype).expand(2, 5), torch.ones(5)
        same((function(x, total), total), (x, 1 + x.sum(0).float()))
    with torch.enable_grad(), pytest.raises(UserError, match="argument 'x': it needs gradients"):
        function(torch.ones(2, 5, requires_grad=True), total)


def test_exported_programs(tmp_path):
    module, x = nn.Sequential(nn.Linear(4, 3), nn.GELU()).eval(), torch.randn(5, 4)
    program = torch.export.export(module, (x[:2],), dynamic_shapes=({0: torch.export.Dim("batch", max=8)},))
    torch.export.save(program, tmp_path / "net.pt2")
    for source in (program, tmp_path / "net.pt2"):
        with load(compile(source, tmp_path / "package")) as model:
            same(*map(torch.from_numpy, model.run({"input": x}).values()), module(x))
    (tmp_path / "net.pt2").write_text("not an archive")
    for wrong, words in [(tmp_path / "net.pt2", "not a .pt2 archive"), (module, "torch.export.export")]:
        with pytest.raises(UserError, match=words):
            compile(wrong, tmp_path / "package")


def test_parameters_are_packed_once_and_never_stale(builds, monkeypatch):
    from sketchfuse.compiler.jitting import torch_backend

    monkeypatch.setattr(torch_backend, "FEW_CALLS", 0)
    module, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval(), torch.randn(1, 3, 6, 6)
    compiled, (convolution, norm) = torch.compile(module, backend="sketchfuse"), module
    for _ in range(3):
        same(compiled(x), module(x))
    assert [len(graph.inputs) for graph in builds] == [1]
    changes = [
        lambda: convolution.weight.mul_(2),
        lambda: convolution.weight.data.add_(1),
        lambda: setattr(convolution.bias, "data", torch.randn(4)),
        lambda: setattr(norm, "weight", nn.Parameter(torch.randn(4))),
        lambda: module.load_state_dict({name: value + 1 for name, value in module.state_dict().items()}),
    ]
    for change in changes:
        change()
        same(compiled(x), module(x), rtol=1e-4, atol=1e-4)
    shared = norm.running_mean.numpy()
    for _ in range(2):
        same(compiled(x), module(x), rtol=1e-4, atol=1e-4)
        shared += 1
    assert len(builds) == len(changes) + 2


def test_parameters_from_a_mapped_file_are_packed(builds, tmp_path):
    module, x = nn.Linear(4, 3), torch.randn(2, 4)
    torch.save(module.state_dict(), tmp_path / "state.pt")
    module.load_state_dict(torch.load(tmp_path / "state.pt", mmap=True), assign=True)
    compiled = torch.compile(module, backend="sketchfuse")
    for turn in range(6):
        same(compiled(x), module(x))
        module.bias.data += turn
    # The bias keeps changing, so it ends as an input.
    assert [len(graph.inputs) for graph in builds] == [1, 1, 2]


def test_dynamic_sizes_share_a_package(builds):
    module = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    compiled = torch.compile(module, backend="sketchfuse", dynamic=True)
    for batch, tokens in [(2, 5), (3, 9), (7, 2), (2, 30)]:
        x = torch.randn(batch, tokens, 16)
        same(compiled(x), module(x))
    assert len(builds) == 1


def test_the_fused_operators_are_spelled_out_truly():
    from sketchfuse.compiler.frontends.pytorch.fast_paths import SPELLED_OUT

    class Comparing(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if function in SPELLED_OUT:
                self.calls += 1
                same(SPELLED_OUT[function](*arguments), result)
            return result

    x, padding = torch.randn(3, 5, 16), torch.arange(5) > torch.tensor([[4], [2], [0]])
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1)
    with Comparing() as mode, pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.overrides, "has_torch_function", lambda _: False)
        for norm_first, activation in ((False, "relu"), (True, "gelu")):
            layer = nn.TransformerEncoderLayer(16, 2, 8, 0, activation, batch_first=True, norm_first=norm_first).eval()
            layer(x), layer(x, causal), layer(x, None, padding), layer(x, causal, padding)
            layer.self_attn(x, x, x, padding, average_attn_weights=norm_first)
    assert mode.calls == 10


def test_views_changes_and_numbers_behave_as_in_eager():
    def function(x, count):
        count += 1
        y = (x * 2).T.contiguous().T
        return y, y[1], x[:, 1:], x.shape[0] * 2, (x + count).T

    outcomes = []
    for version in (function, torch.compile(function, backend="sketchfuse", dynamic=True)):
        x, count = torch.arange(12.0).reshape(3, 4), torch.zeros(())
        whole, row, part, size, turned = version(x, count)
        row += 1
        part.zero_()
        outcomes.append((x, count, whole, torch.tensor([size, *whole.stride(), *turned.stride()]), turned))
    same(*outcomes)


def test_inference_mode():
    with torch.inference_mode():
        module, x = nn.Linear(4, 3), torch.randn(2, 4)
        compiled = torch.compile(module, backend="sketchfuse")
        for _ in range(2):
            same(compiled(x), module(x))
            module.weight.mul_(2)
        assert torch.compile(lambda x: x.T[1:], backend="sketchfuse")(x).data_ptr() == x.T[1:].data_ptr()


def test_refusals_say_why():
    with torch.enable_grad(), pytest.raises(Exception, match="needs gradients"):
        torch.compile(nn.Linear(2, 2), backend="sketchfuse")(torch.ones(2))
    with pytest.raises(UserError, match="linalg_eig"):
        torch.compile(lambda x: torch.linalg.eigvalsh(x), backend="sketchfuse")(torch.eye(2))
    with pytest.raises(Exception, match="did you mean 'fast_math'"):
        torch.compile(lambda x: -x, backend="sketchfuse", options={"fastmath": True})(torch.eye(2))
