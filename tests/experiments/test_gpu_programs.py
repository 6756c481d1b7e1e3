"""The reader behind `make compile-for-gpu`, on a small program in XLA's own notation."""

import importlib
from pathlib import Path

import pytest

HLO = """
%write (cache: bf16[1000,8], new: bf16[1,8], at: s32[]) -> bf16[1000,8] {
  %cache = bf16[1000,8]{1,0} parameter(0)
  %new = bf16[1,8]{1,0} parameter(1)
  %at = s32[] parameter(2)
  ROOT %put = bf16[1000,8]{1,0} dynamic-update-slice(%cache, %new, %at, %at)
}
%look_up (table: bf16[1000,8], row: s32[]) -> f32[1,8] {
  %table = bf16[1000,8]{1,0} parameter(0)
  %row = s32[] parameter(1)
  %wide = f32[1000,8]{1,0} convert(%table)
  ROOT %got = f32[1,8]{1,0} dynamic-slice(%wide, %row, %row), dynamic_slice_sizes={1,8}
}
%skip (same: bf16[1000,8]) -> bf16[1000,8] {
  ROOT %same = bf16[1000,8]{1,0} parameter(0)
}
%duplicate (old: bf16[1000,8]) -> bf16[1000,8] {
  %old = bf16[1000,8]{1,0} parameter(0)
  ROOT %twin = bf16[1000,8]{1,0} copy(%old)
}
%step (x: bf16[1000,8]) -> bf16[1000,8] {
  %x = bf16[1000,8]{1,0} parameter(0)
  %i = s32[] constant(0)
  ROOT %either = bf16[1000,8]{1,0} conditional(%i, %x, %x), branch_computations={%skip, %duplicate}
}
%round (y: bf16[1000,8]) -> bf16[1000,8] {
  %y = bf16[1000,8]{1,0} parameter(0)
  %j = s32[] constant(0)
  %entry = bf16[1,8]{1,0} constant({...})
  %a = bf16[1000,8]{1,0} fusion(%y, %entry, %j), kind=kLoop, calls=%write
  %b = f32[1,8]{1,0} fusion(%a, %j), kind=kLoop, calls=%look_up
  ROOT %c = bf16[1000,8]{1,0} while(%a), body=%step, backend_config={"known_trip_count":{"n":"2"}}
}
ENTRY %main (z: bf16[1000,8]) -> bf16[1000,8] {
  %z = bf16[1000,8]{1,0} parameter(0)
  ROOT %loop = bf16[1000,8]{1,0} while(%z), body=%round
}
"""
THUNKS = """
001: kWhile         [source | sink]
  body:
    000: kCommandBuffer [source | next=002 (1)]
        001: kConditional  [source | sink]
    002: kWhile         [prev=000 (1) | sink]
      body:
        003: kConditional  [source | sink]
"""


@pytest.fixture
def reader(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "experiments")
    return importlib.import_module("common.gpu_programs")


def test_kernels_move_what_they_touch_by_the_dearest_branch(reader):
    found = reader.launches(reader.Program(HLO), "round", {})
    assert [launch.bytes for launch in found] == [16 + 16 + 4, 16 + 4 + 32, 32_000, 32_000]


@pytest.mark.parametrize(("target", "read"), [("mosaic_gpu_v2", 4000), ("__cublas$gemm", 16_000)])
def test_only_a_pallas_kernel_reads_a_share_of_a_pool(reader, target, read):
    call = f'custom-call(%old), custom_call_target="{target}"'
    program = reader.Program(HLO.replace("copy(%old)", call))
    (launch,) = reader.launches(program, "duplicate", {16_000: 0.25})
    assert launch.bytes == read + 16_000


def test_the_host_waits_outside_graphs_unless_it_can_count_the_steps(reader):
    assert reader.host_control(THUNKS, reader.Program(HLO)) == (3, 2)
    with pytest.raises(ValueError, match="another form"):
        reader.host_control("", reader.Program(HLO))
