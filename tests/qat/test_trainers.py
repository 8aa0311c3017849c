"""The real trainers of Lightning and Hugging Face. This file is also the script of Lightning's two processes."""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xnnquant
from tests.kit import FOUR_BIT, QAT, assert_same_state, chain, conv, everywhere, images, norm, sqnr
from xnnquant import convert, prepare_qat

lightning = pytest.importorskip("lightning")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
pytestmark = pytest.mark.slow


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.backbone, self.head, self.epochs = chain(conv(), norm(), nn.ReLU()).train(), conv(), 0

    def forward(self, x):
        return self.head(self.backbone(x))

    def training_step(self, batch, _):
        self.log("loss", loss := F.mse_loss(self.head(self.backbone(batch)), batch))
        return loss

    def validation_step(self, batch, _):
        self.log("error", F.mse_loss(self(batch), batch))

    def on_train_epoch_end(self):
        self.epochs += 1

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def fit(folder, epochs, checkpoint=None, calibration=None, **options):
    torch.manual_seed(0)
    prepared, (data,) = prepare_qat(Lit(), images(), everywhere(QAT), calibration=calibration), images(8)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, default_root_dir=folder, **quiet, **options)
    loader = torch.utils.data.DataLoader(data, 2)
    trainer.fit(prepared, loader, loader, ckpt_path=checkpoint)
    return prepared, trainer


def test_lightning_trains_validates_and_resumes(tmp_path):
    _, trainer = fit(tmp_path / "first", 1)
    resumed, later = fit(tmp_path / "second", 2, trainer.checkpoint_callback.best_model_path)
    whole, _ = fit(tmp_path / "whole", 2)
    assert later.callback_metrics["error"] < trainer.callback_metrics["error"]
    assert (resumed.epochs, whole.epochs) == (1, 2)
    assert_same_state(resumed, whole.state_dict())
    assert sqnr(resumed.eval()(*(inputs := images())), convert(resumed).module(*inputs)) > 50


def work(folder):
    torch.manual_seed(int(os.environ.get("LOCAL_RANK", 0)))
    for name, own_samples in (("plain", None), ("calibrated", [images()])):
        prepared, trainer = fit(folder, 1, calibration=own_samples, strategy="ddp", devices=2, limit_val_batches=0)
        state = {key: tensor for key, tensor in prepared.state_dict().items() if "running" not in key}
        torch.save(state, f"{folder}/{name}{trainer.global_rank}.pt")
    torch.distributed.barrier()  # the test waits for the first rank alone
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_lightning_ends_with_one_model_on_two_processes(tmp_path):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, __file__, tmp_path], env=os.environ | environment, check=True, timeout=300)
    for name in ("plain", "calibrated"):
        first, second = (torch.load(tmp_path / f"{name}{rank}.pt") for rank in (0, 1))
        assert first["xnnquant.head/output.trained"]
        torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("adapts", [False, True])
def test_hugging_face_trains_evaluates_and_resumes(tmp_path, adapts):
    def train(checkpoint=None):
        torch.manual_seed(0)
        sizes = transformers.DistilBertConfig(vocab_size=20, dim=16, hidden_dim=16, n_layers=1, n_heads=2)
        model = transformers.DistilBertForSequenceClassification(sizes)
        if adapts:
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_lin"]))
        data = [{"input_ids": ids, "labels": int(ids[0] > 9), "text": "unused"} for ids in torch.randint(20, (8, 6))]
        prepared = prepare_qat(model, example, everywhere(FOUR_BIT))
        options = {"use_cpu": True, "bf16": True, "gradient_checkpointing": True, "learning_rate": 0.01}
        arguments = transformers.TrainingArguments(tmp_path, max_steps=4, save_steps=2, disable_tqdm=True, **options)
        trainer = transformers.Trainer(prepared, arguments, train_dataset=data, eval_dataset=data)
        trainer.train(checkpoint)
        return prepared, trainer

    example = {"input_ids": torch.randint(20, (2, 6))}
    (whole, trainer), (resumed, _) = train(), train(str(tmp_path / "checkpoint-2"))
    assert trainer.evaluate()["eval_loss"] < 0.7
    assert_same_state(resumed, whole.state_dict())
    result = convert(whole)
    assert not any("lora" in name for name in result.weights)
    trainer.accelerator.unwrap_model(whole, keep_fp32_wrapper=False)
    assert sqnr(whole.eval()(**example).logits, result.module(**example).logits) > 40


def test_a_transformers_adapters_resume_and_its_missing_mask_is_refused(tmp_path):
    sizes = transformers.DistilBertConfig(vocab_size=20, dim=16, hidden_dim=16, n_layers=1, n_heads=2)
    sizes.initializer_range = 0.3  # with less, untrained attention has next to no effect
    base, ids = transformers.DistilBertForSequenceClassification(sizes), torch.randint(20, (2, 6))
    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["q_lin"])
    prepared = prepare_qat(peft.get_peft_model(copy.deepcopy(base), adapters), {"input_ids": ids}, everywhere(QAT))
    prepared.train()(input_ids=ids, attention_mask=(ids > 5).long(), labels=torch.tensor([0, 1]))
    with pytest.raises(xnnquant.ModelError, match="the input 'attention_mask',"):
        convert(prepared)
    prepared.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert_same_state(prepare_qat(loaded, {"input_ids": ids}, everywhere(QAT)), prepared.state_dict())


def test_the_manuals_loops_run(tmp_path, monkeypatch):
    """They are marked `py`, since the test of the whole manual also runs without these libraries."""
    monkeypatch.chdir(tmp_path)
    manual = (Path(__file__).parents[2] / "docs/qat.md").read_text(encoding="utf-8")
    loops = re.findall(r"(?ms)^```py\n(.*?)^```", manual)
    assert len(loops) == 2
    for loop in loops:
        exec(loop, names := {"torch": torch, "nn": nn, "F": F, "xnnquant": xnnquant})
        assert names["result"].weights


if __name__ == "__main__":
    work(sys.argv[1])
