"""The hub ids of the models that the benchmarks use, by their names in the tables."""

SMALL, MEDIUM, LARGE = "SmolLM2-135M", "SmolLM2-360M", "SmolLM2-1.7B"
SMOLLM3 = "SmolLM3-3B"
GRANITE, PYTHIA, GPT2 = "Granite-1b-a400m", "pythia-160m", "GPT-2"

HUB_IDS = {
    **{name: f"HuggingFaceTB/{name}-Instruct" for name in (SMALL, MEDIUM, LARGE)},
    GRANITE: "ibm-granite/granite-3.1-1b-a400m-instruct",
    SMOLLM3: "HuggingFaceTB/SmolLM3-3B",
    PYTHIA: "EleutherAI/pythia-160m",
    GPT2: "openai-community/gpt2",
}
