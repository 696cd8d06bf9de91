"""The GPUs that programs are compiled for, by NVIDIA's published figures."""

from typing import NamedTuple

_JAX_SHARE = 0.75  # Of a GPU's memory, by default.


class Gpu(NamedTuple):
    capability: str
    cores: int
    fpus_per_core: int
    threads_per_core: int
    shared_memory: int  # A core's. This and the rest are in bytes.
    l2_cache: int
    memory: int
    bandwidth: int
    ghz: float

    @property
    def usable_gb(self) -> float:
        return _JAX_SHARE * self.memory / 1e9

    def target_config(self) -> str:
        """As XLA's GpuTargetConfigProto."""
        major, minor = self.capability.split(".")
        reserved = 1024 if int(major) >= 8 else 0
        fields = {
            "core_count": self.cores,
            "fpus_per_core": self.fpus_per_core,
            "clock_rate_ghz": self.ghz,
            "threads_per_warp": 32,
            "threads_per_block_limit": 1024,
            "threads_per_core_limit": self.threads_per_core,
            "registers_per_block_limit": 65536,
            "registers_per_core_limit": 65536,
            "shared_memory_per_block": 49152,
            "shared_memory_per_block_optin": self.shared_memory - reserved,
            "shared_memory_per_core": self.shared_memory,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 65535,
            "block_dim_limit_z": 65535,
            "device_memory_size": self.memory,
            "memory_bandwidth": self.bandwidth,
            "l2_cache_size": self.l2_cache,
            "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
        }
        device = " ".join(f"{name}: {x}" for name, x in fields.items())
        versions = "dnn_version_info { major: 9 minor: 22 } runtime_version { major: 13 }"
        return f'gpu_device_info {{ {device} }} platform_name: "CUDA" {versions}'


GPUS = {
    "H100": Gpu("9.0", 132, 128, 2048, 228 << 10, 50 << 20, 85_049_802_752, 3_352 * 10**9, 1.98),
    "T4": Gpu("7.5", 40, 64, 1024, 64 << 10, 4 << 20, 15 * 10**9, 320 * 10**9, 1.59),
}
