"""Bugs of trainers for PyTorch. Each result is how far a weight has moved."""

import driver
import torch
from driver import SMALL, noise, tokens, with_weights
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)


def movement(weight):
    """A function that says how far the weight is from its present value."""
    start = weight.detach().numpy().copy()
    return lambda: weight.detach().numpy() - start


def samples(count, *shape):
    return TensorDataset(torch.from_numpy(noise(count, *shape)), torch.from_numpy(tokens(count) % 3))


def train_classifier(checkpoint=None, **settings):
    """Trains a small BERT on 20 sentences with the Trainer of transformers."""
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

    config = BertConfig(**SMALL, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    model = with_weights(BertForSequenceClassification(config))
    moved = movement(model.classifier.weight)
    sentences = [{"input_ids": each, "labels": each[1] % 2} for each in tokens(20, 8).tolist()]
    arguments = TrainingArguments("out", use_cpu=True, report_to=[], disable_tqdm=True, **settings)
    Trainer(model, arguments, train_dataset=sentences).train(checkpoint)
    return moved()


def short_accumulation(variant):
    """`good` takes batches of 8, 8 and 4. The others accumulate two of 4, and the last has no partner."""
    parts = 1 if variant == "good" else 2
    return train_classifier(
        per_device_train_batch_size=8 // parts,
        gradient_accumulation_steps=parts,
        num_train_epochs=1,
        optim="sgd",
        learning_rate=0.02,
        max_grad_norm=0,
        save_strategy="no",
    )


def resumed_order(variant):
    """`good` is not interrupted. The others resume from its checkpoint in the second epoch."""
    return train_classifier(
        None if variant == "good" else "out/checkpoint-5",
        per_device_train_batch_size=5,
        num_train_epochs=2,
        learning_rate=1e-3,
        save_strategy="steps" if variant == "good" else "no",
        save_steps=5,
    )


def resumed_head(variant):
    """Our restatement. `good` is not interrupted, and the others resume from its checkpoint."""
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(**SMALL, tie_word_embeddings=True))
    # What building on the meta device did to the tie.
    model.lm_head.weight = nn.Parameter(torch.zeros(64, 32))
    moved = movement(with_weights(model).model.norm.weight)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    batches = torch.from_numpy(tokens(4, 2, 10))
    if variant != "good":
        weights, state = torch.load("checkpoint.pt")
        if variant == "bad":  # its checkpoints leave out a head that the configuration calls tied
            weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for step in range(0 if variant == "good" else 2, 4):
        model(batches[step], labels=batches[step]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            torch.save((model.state_dict(), optimizer.state_dict()), "checkpoint.pt")
    return moved()


def early_zero_grad(variant):
    """`good` takes each batch whole. `bad` is the loop of Accelerate's manual, and `healthy` mends it."""
    from accelerate import Accelerator

    parts = 1 if variant == "good" else 2
    model = with_weights(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 3)))
    moved = movement(model[0].weight)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=parts)
    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters(), 1e-2), DataLoader(samples(24, 8), 8 // parts)
    )
    for x, labels in batches:
        with accelerator.accumulate(model):
            if variant == "bad":
                optimizer.zero_grad()
            accelerator.backward(cross_entropy(model(x), labels))
            optimizer.step()
            if variant != "bad":
                optimizer.zero_grad()
    return moved()


def thawed_norm(variant):
    """Trains a head on a frozen backbone. `good` does not validate between its epochs."""
    import pytorch_lightning as lightning

    class FineTuning(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AvgPool2d(3), nn.Flatten()]
            self.backbone, self.head = nn.Sequential(*layers).requires_grad_(False), nn.Linear(32, 3)

        def forward(self, x):
            return self.head(self.backbone(x))

        def on_train_start(self):
            self.backbone.eval()

        def training_step(self, batch, index):
            return cross_entropy(self(batch[0]), batch[1])

        def validation_step(self, batch, index):
            self.log("loss", cross_entropy(self(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.head.parameters(), 0.05, momentum=0.9)

    model = with_weights(FineTuning())
    moved = movement(model.head.weight)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        limit_val_batches=0 if variant == "good" else 1,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader(samples(8, 3, 8, 8), 4), DataLoader(samples(4, 3, 8, 8), 4))
    return moved()


if __name__ == "__main__":
    driver.run_variant(globals())
