"""Train, report, answer and export without the command line: `python examples/fine_tune.py MODEL DATA FOLDER`."""

import logging
import sys

from horizonlm import Sampler, Sampling, SFTTrainer, export_model, load_config, open_model

model, data, folder = sys.argv[1:]
logging.basicConfig(format="%(message)s")
logging.getLogger("horizonlm").setLevel(logging.INFO)

places = [f"initialization={model}", f"data.dataset.path={data}", f"trainer.run_dir={folder}"]
config = load_config(["name=sft", *places, "trainer.report=true"])
SFTTrainer(config).train()  # goes on from the last save, if there is one

trained = open_model(folder)
print(Sampler(trained).answer(["What can you do?"], Sampling(max_tokens=32))[0])
export_model(trained, f"{folder}/export", overwrite=True)
