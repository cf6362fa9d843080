"""Compiles StableHLO files for an L4, with no card. It runs in the environment that has JAX."""

import json
import os
import sys
import time
from pathlib import Path

os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "XLA_FLAGS": "--xla_gpu_autotune_level=0",  # tuning would run the kernels
}

from jax.experimental import topologies
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jaxlib import xla_client

# A GpuTargetConfigProto. XLA ships none for this card.
L4 = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 1536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 101376
  shared_memory_per_core: 102400 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  core_count: 58 fpus_per_core: 128 clock_rate_ghz: 2.04 l2_cache_size: 50331648
  memory_bandwidth: 300000000000 device_memory_size: 23570219008
  cuda_compute_capability { major: 8 minor: 9 }
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 10 }
device_description_str: "NVIDIA L4"
"""


def main(files: list[str]) -> None:
    [device] = topologies.get_topology_desc(
        platform="cuda", target_config=L4, topology="1x1x1"
    ).devices
    for file in map(Path, files):
        module = ir.Module.parse(file.read_text(), mlir.make_ir_context())
        started_at = time.process_time()
        program = device.client.compile(
            module, xla_client.DeviceList((device,)), xla_client.CompileOptions()
        )
        seconds, memory = time.process_time() - started_at, program.get_compiled_memory_stats()
        [compiled] = program.hlo_modules()
        file.with_suffix(".hlo").write_text(compiled.to_string())
        facts = {
            "compile_s": seconds,
            "scratch_bytes": memory.temp_size_in_bytes,
            "output_bytes": memory.output_size_in_bytes,
            "aliased_bytes": memory.alias_size_in_bytes,
        }
        file.with_suffix(".json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(sys.argv[1:])
