"""A project for the tests of a model that generates."""

import contextlib

import soundfile
import tiny_generators as tiny
import torch
import transformers
from task_projects import TaskProject

from trtforge.compiler.graph import files
from trtforge.compiler.graph.session import host_program
from trtforge.core.records.graph import PreparedInfo


class LoopProject(TaskProject):
    @classmethod
    def made(cls, model, folder, shapes, **params):
        """Every stage has run."""
        params = {"batch_sizes": [2], "package": {"allow_emulated": True}} | params
        project = cls(folder, **params)
        if model.config.model_type == "whisper":
            data = tiny.write_sounds(project.data / "sounds")
        else:
            data = tiny.write_table(project.data / "texts.csv", text=tiny.prompts())
        tiny.save(model, project.data / "model")
        data = data.removeprefix(f"{folder}/")
        return project.model(source="hf:data/model", data=data, shapes=shapes).until("package")

    @property
    def bundle(self):
        return self.folder / f"models/package/bundles/net_batch_{self.params['batch_sizes'][0]}"

    @property
    def prepared_graph(self):
        return self.folder / "models/prepared/net" / files.MODEL

    def generator(self):
        """The fp32 graph's loop, for a test to plant a fault in."""
        interface = PreparedInfo.load(self.prepared_graph.parent).interface
        return host_program(files.load(self.prepared_graph), interface).driver.generator

    def verdict(self, generator):
        with contextlib.chdir(self.folder):
            return self._validator().judge(generator.run)


def greedy_texts(source, items, most):
    """What transformers generates for each item alone. A sound is a file."""
    config = transformers.AutoConfig.from_pretrained(source)
    model = getattr(transformers, config.architectures[0]).from_pretrained(source, dtype="float32")
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(source), []
    for item in items:
        if isinstance(item, str):
            feed = dict(tokenizer(item, return_tensors="pt", return_token_type_ids=False))
        else:
            wave, rate = soundfile.read(item, dtype="float32")
            extractor = transformers.AutoFeatureExtractor.from_pretrained(source)
            feed = dict(extractor(wave, sampling_rate=rate, return_tensors="pt"))
        with torch.no_grad():
            (tokens,) = model.generate(**feed, max_new_tokens=most, do_sample=False, num_beams=1)
        start = 0 if config.is_encoder_decoder else feed["input_ids"].shape[1]
        text = tokenizer.decode(tokens[start:].tolist(), skip_special_tokens=True)
        texts.append(text if isinstance(item, str) else text.strip())
    return texts
