"""Offers vLLM the weight transfer backend "float8comm".

Every vLLM process imports this, so it lies beside the package, which loads only if it is chosen.
"""


def register() -> None:
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    WeightTransferEngineFactory.register_engine(
        "float8comm", "float8comm.integrations.vllm", "DirectoryEngine"
    )
