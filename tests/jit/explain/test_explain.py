import gc
import traceback
import weakref
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import drypoint

HOSTILE = "</code><script>alert(1)</script>\"'&"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, 2))
        self.gated = True

    def forward(self, x):
        y = self.blocks(x)
        if self.gated:
            y = y * y.sigmoid()
        return y


def called(function, *args, times=3, **options):
    fast = drypoint.compile(function, **options)
    with torch.no_grad():
        for _ in range(times):
            fast(*args)
    return fast


def test_a_new_recording_names_the_guard_its_values_and_the_line():
    net, x = Net(), torch.randn(3, 4)
    fast = called(net, x)
    net.gated = False
    with torch.no_grad():
        fast(x)
    report = drypoint.explain(fast)
    assert (report.recordings, report.compiled_calls, report.graph_breaks, report.torch_ops) == (2, 2, [], [])
    assert [variant.calls for variant in report.variants] == [2, 0]
    assert f"self.gated is True (now False)    # {__file__}:" in str(report) and "if self.gated:" in str(report)
    assert any(guard.startswith("self.gated is False") for guard in report.variants[1].guards)
    assert "aten.sigmoid" in report.variants[0].graph and "aten.sigmoid" not in report.variants[1].graph


def test_each_kernel_has_a_time_and_a_source_line():
    report = drypoint.explain(called(Net(), torch.randn(3, 4)))
    kernels = report.variants[0].profile.kernels
    assert all(kernel.seconds > 0 for kernel in kernels)
    assert {location.file for kernel in kernels for location in kernel.locations} == {__file__}
    assert "GFLOP/s" in str(report) and "matmul" in str(report)


def test_a_break_has_a_place_and_a_fix_and_the_parts_are_reported():
    net = Net()

    def detour(x):
        return net(torch.from_numpy(x.numpy() * 2))

    report = drypoint.explain(called(detour, torch.randn(3, 4), times=5))
    line = detour.__code__.co_firstlineno + 1
    assert report.graph_breaks == [f"Tensor.numpy cannot be recorded    # {__file__}:{line}"]
    assert "Fix: use torch's functions" in str(report)
    assert [variant.name for variant in report.variants] == ["Net"] and report.compiled_calls


def test_operators_left_to_torch_are_listed():
    report = drypoint.explain(called(lambda x: torch.linalg.eigvalsh(x + x.T) * 2, torch.randn(3, 3)))
    assert len(report.torch_ops) == 1 and "eig" in report.torch_ops[0] and "Left to torch" in str(report)


def test_a_call_that_fell_back_to_eager_says_why():
    fast = called(lambda x, index: x[index], torch.randn(3), torch.tensor([1]))
    with pytest.raises(IndexError), torch.no_grad():
        fast(torch.randn(3), torch.tensor([7]))
    assert "ran again in eager, because native code stopped" in str(drypoint.explain(fast))


@pytest.mark.parametrize("kind", [lambda function: function, lambda function: nn.Sequential(Lambda(function))])
def test_fullgraph_raises_at_the_users_line_with_no_frames_of_ours(kind):
    def detour(x):
        return torch.from_numpy(x.numpy())

    with pytest.raises(drypoint.CaptureError) as caught:
        drypoint.compile(kind(detour), fullgraph=True)(torch.ones(2))
    first, place, fix = str(caught.value).splitlines()
    assert first.startswith("[numpy] ") and place.endswith("return torch.from_numpy(x.numpy())") and "Fix: " in fix
    assert [frame.filename for frame in traceback.extract_tb(caught.tb)] == [__file__]


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), {}, ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(attrs)

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_the_users_strings_stay_text(tmp_path):
    layers = nn.ModuleDict({HOSTILE: Net()})

    def function(x, name):
        return layers[name](x)  # <img src=x onerror=alert(1)>

    function.__qualname__ = HOSTILE
    report = drypoint.explain(called(function, torch.randn(3, 4), HOSTILE))
    report.save_html(tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    page = Page(text)
    assert not page.tags & {"script", "img", "link"} and not {"src", "href", "onerror"} & page.attributes.keys()
    for shown in (HOSTILE, "y = y * y.sigmoid()", "aten.linear.default", ".blocks.0", "guards", "GFLOP/s"):
        assert shown in page.text
    embedded = Page(report._repr_html_())
    assert embedded.tags == {"iframe"} and embedded.attributes["srcdoc"] == text


def test_a_report_keeps_no_argument_alive():
    net = Net()
    report, alive = drypoint.explain(called(lambda net, x: net(x), net, torch.randn(3, 4))), weakref.ref(net)
    del net
    gc.collect()
    assert alive() is None and report.compiled_calls == 2


def test_what_was_not_compiled_is_an_error_unless_compilation_is_off(monkeypatch):
    with pytest.raises(TypeError, match=r"what drypoint\.compile returns"):
        drypoint.explain(Net())
    monkeypatch.setenv("DRYPOINT_DISABLE", "1")
    report = drypoint.explain(called(Net(), torch.randn(3, 4)))
    assert report.recordings == 0 and "DRYPOINT_DISABLE" in str(report)
