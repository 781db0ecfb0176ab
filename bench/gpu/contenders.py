"""The benchmark's jobs, and the rows that each of them measures."""

from bench.gpu import ddp_step, libraries, loops, over_nccl, report

CONTENDERS: dict[str, dict[str, type[libraries.Library]]] = {
    "ucomm": {
        report.BACK_TO_BACK: libraries.Ucomm,
        report.AFTER_KERNEL: loops.AfterKernel,
        "ucomm, the same with stream=": loops.OnStream,
        "ucomm, the same in a graph": loops.InGraph,
        "ucomm, alltoall": loops.Alltoall,
        "ucomm, sendrecv": loops.Sendrecv,
        "ucomm, halo_exchange": loops.Halos,
        f"ucomm, {loops.GRADIENTS} gradients": loops.Gradients,
    },
    "copy": {"copy": libraries.Copy},
    "over-nccl": {
        report.OVER_NCCL: over_nccl.UcommOverNccl,
        report.BARE_NCCL: over_nccl.BareNccl,
    },
    "ddp": {"DDP step on ucomm": ddp_step.DdpOnUcomm, "DDP step on Gloo": ddp_step.DdpOnGloo},
    "mpi4py-staged": {"mpi4py-staged": libraries.StagedMpi},
    "mpi4py-cuda": {"mpi4py-cuda": libraries.AwareMpi},
    "gloo": {"gloo": libraries.Gloo},
    "nccl": {"nccl": libraries.Nccl},
}
