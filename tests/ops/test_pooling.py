import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from torchvision.ops import roi_align

from iou_d2.ops import PrRoIPool, backends, library, pool_pyramid, prroi_pool
from iou_d2.ops.reference_pooling import TiledPooling, reference_pool_pyramid
from tests.support import oracles

NAN, INF = float("nan"), float("inf")
LAYOUTS = {
    "nchw": lambda x: x.contiguous(),
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "strided": lambda x: x.repeat_interleave(2, dim=3)[..., ::2],
}
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def random_rois(count, extent, images=2, dtype=torch.float32):
    """Boxes from a fraction of a cell to the whole map, some of them over its border."""
    corner = (torch.rand(count, 2) * 1.1 - 0.15) * extent
    size = 0.3 + torch.rand(count, 2) ** 2 * extent * 0.8
    return torch.cat([torch.randint(images, (count, 1)), corner, corner + size], 1).to(dtype)


def with_gradients(pool, features, rois, grad):
    features, rois = features.detach().requires_grad_(), rois.detach().requires_grad_()
    output = pool(features, rois)
    return output, *torch.autograd.grad(output, [features, rois], grad)


def reference(size, scale=1.0):
    def pool(features, rois):
        levels = torch.zeros(len(rois), dtype=torch.int64)
        return reference_pool_pyramid([features], rois, levels, [scale], *size, -1, True)

    return pool


@pytest.mark.parametrize("aligned", [True, False])
def test_matches_quadrature(backend, aligned):
    features = torch.randn(2, 3, 9, 11, dtype=torch.float64)
    rois = random_rois(12, 22, dtype=torch.float64)
    expected = oracles.prroi_pool(features, rois, (3, 2), 0.5, aligned)
    assert_close(prroi_pool(features, rois, (3, 2), 0.5, aligned), expected)


def test_gradcheck(backend):
    features = torch.randn(2, 2, 6, 7, dtype=torch.float64, requires_grad=True)
    rois = random_rois(6, 14, dtype=torch.float64)
    boxes = rois[:, 1:].clone().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x, b: prroi_pool(x, torch.cat([rois[:, :1], b], 1), (2, 3), 0.5),
        (features, boxes),
        fast_mode=backend == "emulated cuda",
    )


def check_against_the_reference(dtype, layout):
    # Few boxes are staged one by one, and many together.
    for channels, count, size in [
        (1, 3, (1, 1)),
        (3, 7, (9, 12)),
        (4, 5, (3, 3)),
        (19, 40, (2, 3)),
        (128, 9, (7, 7)),
        (70, 2, (5, 4)),
    ]:
        features = torch.randn(2, channels, 19, 21).to(dtype)
        rois = random_rois(count, 20)
        grad = torch.randn(count, channels, *size).to(dtype)
        arrange = LAYOUTS[layout]
        got = with_gradients(PrRoIPool(size), arrange(features), rois, arrange(grad))
        wanted = with_gradients(reference(size), features.double(), rois.double(), grad.double())
        assert got[0].dtype == got[1].dtype == dtype
        assert got[0].is_contiguous()
        for ours, exact in zip(got, wanted, strict=True):
            tolerance = TOLERANCES[ours.dtype] * max(1, exact.abs().max().item())
            assert_close(ours.double(), exact, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_dtype_and_layout(backend, dtype, layout):
    check_against_the_reference(dtype, layout)


@pytest.mark.parametrize("isa", ["baseline", "avx2"])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_older_instruction_sets(monkeypatch, isa, dtype, layout):
    monkeypatch.setenv("IOU_D2_CPU", isa)
    check_against_the_reference(dtype, layout)


def test_many_boxes_equal_small_chunks(backend):
    count, channels = (2000, 256) if backend in ("cpu", "cuda") else (300, 5)
    features, rois = torch.randn(2, channels, 12, 16), random_rois(count, 16)
    grad = torch.randn(count, channels, 7, 8) * (torch.rand(count, 1, 1, 1) < 0.5)
    pool = PrRoIPool((7, 8))
    whole = with_gradients(pool, features, rois, grad)
    chunks = zip(rois.split(100), grad.split(100), strict=True)
    outputs, feature_grads, box_grads = zip(
        *(with_gradients(pool, features, *x) for x in chunks), strict=True
    )
    assert_close(
        whole, (torch.cat(outputs), sum(feature_grads), torch.cat(box_grads)), rtol=1e-4, atol=1e-3
    )
    assert torch.equal(whole[1], with_gradients(pool, features, rois, grad)[1])


@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_a_side_stream(backend):
    features, rois, grad = (
        torch.randn(2, 64, 40, 40),
        random_rois(500, 40),
        torch.randn(500, 64, 7, 7),
    )
    expected = with_gradients(PrRoIPool(7), 2 * features, rois, grad)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would run before its input is ready
        got = with_gradients(PrRoIPool(7), features.mul_(2), rois, grad)
    torch.cuda.synchronize()
    assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_precision_value_survives(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    features = values.view(1, -1, 1, 1)
    pooled = pool_pyramid(
        [features], torch.tensor([[0.0, 0, 0, 1, 1]]), torch.tensor([0]), 1, [1.0], True, 1
    )
    assert_close(pooled.flatten(), values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("ratio", [0, 1, 2, 9])
def test_sampling_matches_roi_align(backend, aligned, ratio):
    features = torch.randn(2, 5, 20, 24, dtype=torch.float64, requires_grad=True)
    special = torch.tensor([[0, 8, 8, 8, 20], [1, 0, 0, 48, 40], [0, -90, -90, 300, 300]])
    rois = torch.cat([random_rois(200, 48, dtype=torch.float64), special])
    levels = torch.zeros(len(rois), dtype=torch.int64)
    ours = pool_pyramid([features], rois, levels, (3, 4), [0.5], aligned, ratio)
    theirs = roi_align(features, rois, (3, 4), 0.5, ratio, aligned)
    assert_close(ours, theirs)
    grad = torch.randn_like(ours)
    assert_close(*(torch.autograd.grad(x, features, grad) for x in (ours, theirs)))


def test_levels_in_one_call_equal_separate_calls(backend):
    features = [torch.randn(2, 4, n, n, requires_grad=True) for n in (32, 16, 8)]
    scales, rois, levels = [1, 0.5, 0.25], random_rois(20, 32), torch.randint(2, (20,))
    output = pool_pyramid(features, rois, levels, 3, scales)
    grads = torch.autograd.grad(output.sum(), features)
    for level, (x, scale) in enumerate(zip(features, scales, strict=True)):
        alone = prroi_pool(x, rois[levels == level], 3, scale)
        assert_close(output[levels == level], alone)
        assert_close(grads[level], torch.autograd.grad(alone.sum(), x)[0])


def test_boxes_may_be_a_list_per_image():
    features, rois = torch.randn(2, 3, 8, 8), random_rois(4, 8)
    rois[:, 0] = torch.tensor([0, 1, 1, 1])
    listed = prroi_pool(features, [rois[:1, 1:], rois[1:, 1:]], 2)
    assert torch.equal(listed, prroi_pool(features, rois, 2))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "box",
    [
        [2, 2, 2, 5],
        [5, 2, 2, 5],
        [5, 5, 2, 2],
        [1e9, 1e9, 2e9, 2e9],
        [-3e38, -3e38, 3e38, 3e38],
        [NAN, 1, 4, 4],
        [1, 1, 4, INF],
        [-INF, -INF, INF, INF],
    ],
)
def test_degenerate_boxes_give_zeros(backend, layout, box):
    features = LAYOUTS[layout](torch.rand(1, 64, 8, 8) + 1)
    rois = torch.tensor([[0.0, *box]])
    for result in with_gradients(PrRoIPool(2), features, rois, torch.ones(1, 64, 2, 2)):
        assert_close(result, torch.zeros_like(result), rtol=0, atol=1e-30)


def test_a_thin_box_gives_the_value_on_its_line(backend):
    ramp = torch.arange(400.0).expand(1, 1, 4, 400)
    pooled = prroi_pool(ramp, torch.tensor([[0, 300.25, 1, 300.2501, 2]]), 7, aligned=False)
    assert_close(pooled, torch.full_like(pooled, 300.25))


def test_no_boxes(backend):
    features, grad = torch.randn(1, 3, 4, 4), torch.zeros(0, 3, 2, 2)
    output, feature_grad, _ = with_gradients(PrRoIPool(2), features, torch.zeros(0, 5), grad)
    assert output.shape == (0, 3, 2, 2)
    assert not feature_grad.any()


@pytest.mark.parametrize("index", [-1, 2, 0.5, NAN, INF])
def test_bad_batch_index_raises(backend, index):
    arguments = torch.randn(2, 1, 4, 4), torch.tensor([[index, 0.0, 0, 2, 2]]), 2
    if backend == "emulated cuda":  # the kernel alone, without the check that follows it
        assert not pool_pyramid([arguments[0]], arguments[1], torch.tensor([0]), 2, [1.0]).any()
    with pytest.raises(RuntimeError, match="batch index"):
        prroi_pool(*arguments)


@pytest.mark.parametrize(
    ("features", "rois", "size", "message"),
    [
        (torch.zeros(1, 4, 4), torch.zeros(1, 5), 2, "N, C, H, W"),
        (torch.zeros(1, 1, 4, 4).long(), torch.zeros(1, 5), 2, "float"),
        (torch.zeros(1, 1, 4, 4), torch.zeros(1, 4), 2, "R, 5"),
        (torch.zeros(1, 1, 4, 4), torch.zeros(1, 5), 0, "output_size"),
        (torch.zeros(1, 1, 4, 4), torch.zeros(1, 5, device="meta"), 2, "rois on meta"),
    ],
)
def test_bad_arguments_raise(features, rois, size, message):
    with pytest.raises(ValueError, match=message):
        prroi_pool(features, rois, size)


@pytest.mark.parametrize("layout", ["nchw", "channels_last"])
def test_bits_do_not_depend_on_threads(layout):
    inputs = LAYOUTS[layout](torch.randn(2, 128, 40, 40)), random_rois(300, 40)
    grad, threads, results = torch.randn(300, 128, 7, 7), torch.get_num_threads(), []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        results.append(with_gradients(PrRoIPool(7), *inputs, grad))
    assert_close(results[0], results[1], rtol=0, atol=0)
    assert_close(results[0], results[2], rtol=0, atol=0)


@pytest.mark.parametrize("wanted", ["feature", "box"])
def test_only_the_wanted_gradient_is_computed(wanted):
    features = torch.randn(2, 3, 8, 8, requires_grad=wanted == "feature")
    rois = random_rois(3, 8).requires_grad_(wanted == "box")
    with torch.autograd.profiler.profile() as profile:
        prroi_pool(features, rois, 2).sum().backward()
    ran = {event.name for event in profile.function_events if "iou_d2::_pool" in event.name}
    assert ran == {f"iou_d2::_pool_{wanted}_grad"}


@pytest.mark.parametrize("layout", ["nchw", "channels_last"])
def test_opcheck(layout):
    features = [LAYOUTS[layout](torch.randn(2, 3, n, n)).requires_grad_() for n in (8, 4)]
    rois = random_rois(5, 8).requires_grad_()
    rest = (torch.randint(2, (5,)), [1.0, 0.5], 2, 3, -1, True)
    torch.library.opcheck(torch.ops.iou_d2.pool, (features, rois, *rest))
    arguments = (torch.randn(5, 3, 2, 3), [x.detach() for x in features], rois.detach(), *rest)
    torch.library.opcheck(torch.ops.iou_d2._pool_feature_grad, arguments)
    torch.library.opcheck(torch.ops.iou_d2._pool_box_grad, arguments)


def test_autocast_keeps_coordinates_exact(backend):
    features = torch.zeros(1, 1, 4, 1300, dtype=torch.bfloat16)
    features[..., 1203:1207] = 1
    with torch.autocast(features.device.type, torch.bfloat16):
        pooled = prroi_pool(features, torch.tensor([[0, 1204.0, 1, 1206, 3]]), 1)
    assert pooled.dtype == torch.bfloat16
    assert pooled.item() == 1


def test_compile_and_export():
    pool, inputs = PrRoIPool(3, 0.5), (torch.randn(2, 4, 8, 8), random_rois(5, 16))
    grad = torch.randn(5, 4, 3, 3)
    compiled = torch.compile(pool, fullgraph=True)
    assert_close(with_gradients(compiled, *inputs, grad), with_gradients(pool, *inputs, grad))
    shapes = (None, {0: torch.export.Dim("boxes")})
    exported = torch.export.export(pool, inputs, dynamic_shapes=shapes).module()
    more = random_rois(9, 16)
    assert_close(exported(inputs[0], more), pool(inputs[0], more))


def test_ops_import_without_detectron2():
    script = "import sys; sys.modules['detectron2'] = None; import iou_d2.ops as o; print(o.nms)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "function nms" in result.stdout, result.stderr


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("channels", [1, 3, 4, 5])
def test_bytes_pool_as_their_values(layout, channels):
    image, rois = torch.randint(256, (2, channels, 30, 41), dtype=torch.uint8), random_rois(9, 40)
    pooled = prroi_pool(LAYOUTS[layout](image), rois, (5, 12))
    wanted = oracles.prroi_pool(image.double(), rois, (5, 12), 1.0, True)
    assert_close(pooled, wanted.float(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("size", [(7, 7), (3, 11)])
def test_the_references_closed_form_is_the_kernels_box_gradient(size):
    maps = [torch.randn(2, 5, n, n + 3, dtype=torch.float64) for n in (40, 20)]
    rois, levels = random_rois(30, 80, dtype=torch.float64), torch.randint(2, (30,))
    rois[0, 3] = -100
    grad = torch.randn(30, 5, *size, dtype=torch.float64)
    pooled = pool_pyramid(maps, rois.requires_grad_(), levels, size, [0.5, 0.25])
    tiles = TiledPooling(maps, [0.5, 0.25], *size, True).cover(rois.detach(), levels)
    assert_close(tiles.box_gradient(grad), torch.autograd.grad(pooled, rois, grad)[0][:, 1:])


def test_the_references_cost_follows_the_boxes_area():
    def flops(side, rois):
        with FlopCounterMode(display=False) as counter:
            reference((7, 7))(torch.zeros(1, 8, side, side), rois)
        return counter.get_total_flops()

    boxes = torch.tensor([[0.0, 3, 3, 24, 24]] * 50)
    long = torch.tensor([[0.0, 3, 3, 290, 6]])
    assert flops(300, boxes) == flops(30, boxes) > 0
    assert flops(300, torch.cat([boxes, long])) == flops(300, boxes) + flops(300, long)


@pytest.mark.parametrize("broken", [None, "pool", "_pool_feature_grad", "_pool_box_grad"])
def test_a_device_uses_the_kernels_only_if_they_agree_with_the_reference(
    monkeypatch, caplog, broken
):
    kernel = broken and getattr(library.kernels, broken)

    def slightly_wrong(*arguments):
        result = kernel(*arguments)
        return [1.01 * x for x in result] if isinstance(result, list) else 1.01 * result

    if broken:
        monkeypatch.setattr(library.kernels, broken, slightly_wrong)
    backends.prroi_kernels_work.cache_clear()
    state = torch.get_rng_state()
    with torch.inference_mode():
        verdicts = [backends.prroi_kernels_work(torch.device("cpu")) for _ in range(2)]
    assert verdicts == [broken is None] * 2
    assert caplog.text.count("PrRoIPool uses plain PyTorch") == (broken is not None)
    assert torch.equal(torch.get_rng_state(), state)
