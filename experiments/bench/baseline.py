"""The same method written the ordinary way, on transformers and peft.

It is not handicapped: the backbone is frozen, attention is fused, class features are cached, CLIP's prompts
are not padded, the precision is ours, and it borrows our fusion module with its scan kernel.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import train
import vtt
from backbones.export import their_name
from lora import adapters


class Baseline:
    """Starts from the learner's and the VtT module's present values."""

    def __init__(self, learner: train.Learner, module: vtt.VtT, prompts: list[str]) -> None:
        import peft
        import transformers

        self.config, self.device, ours = learner.config, learner.model.device, adapters(learner.model)
        config, targets = self.config, [their_name(name) for name in ours]
        offline: Any = {"attn_implementation": "sdpa", "use_kernels": False}  # no kernels from the hub
        self.model: Any = transformers.AutoModel.from_pretrained(config.model, **offline)
        options = {"r": config.rank, "lora_alpha": config.alpha, "lora_dropout": config.dropout}
        peft.get_peft_model(self.model, peft.LoraConfig(**options, use_rslora=True, target_modules=targets))
        self.model.to(self.device).train()
        self.is_clip, self.tuned = self.model.config.model_type == "clip", list[nn.Parameter]()
        for name, adapter in zip(targets, ours.values(), strict=True):
            layer = self.model.get_submodule(name)
            for theirs, tensor in ((layer.lora_A.default, adapter.A), (layer.lora_B.default, adapter.B)):
                theirs.weight.data.copy_(tensor.data)
                self.tuned.append(theirs.weight)

        words = self.model.text_model.embeddings.token_embedding
        self.module = copy.deepcopy(module)
        self.module.absorb = vtt.absorbing_prompt(config.template, learner.model.tokenize, words, self.encode)
        with torch.no_grad():
            self.class_layers = self.text_layers(learner.model.tokenize(prompts))
        groups: Any = [{"params": self.tuned}, {"params": self.module.parameters(), "lr": config.fusion_lr}]
        self.optimizer = torch.optim.AdamW(groups, config.lr, weight_decay=config.weight_decay)
        self.half = learner.half
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.half == torch.float16)

    def image_layers(self, pixels: Tensor) -> Tensor:
        tower = self.model.vision_model
        hidden = tower(pixels, output_hidden_states=True).hidden_states[1:]
        if self.is_clip:
            return self.model.visual_projection(
                tower.post_layernorm(torch.stack([x[:, 0] for x in hidden], 1))
            )
        return torch.stack([tower.head(tower.post_layernorm(x)) for x in hidden], 1)

    def text_layers(self, ids: Tensor) -> Tensor:
        tower = self.model.text_model
        hidden = torch.stack(tower(ids, output_hidden_states=True).hidden_states[1:], 2)  # (b, n, l, w)
        if self.is_clip:
            return self.model.text_projection(tower.final_layer_norm(hidden[range(len(ids)), ids.argmax(1)]))
        return tower.head(tower.final_layer_norm(hidden[:, -1]))

    def encode(self, ids: Tensor, embeddings: Tensor) -> Tensor:
        with self.model.text_model.embeddings.token_embedding.register_forward_hook(lambda *_: embeddings):
            return self.model.get_text_features(ids).pooler_output

    def gradients(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, list[Tensor], list[Tensor]]:
        """L_ce, L_VtT, and G_ce and G_comb for LoRA's tensors. G_comb stays in every `.grad`."""
        with torch.autocast(self.device.type, self.half, enabled=self.half is not None):
            layers = self.image_layers(pixels)
            loss_vtt = self.module(layers, self.class_layers[labels])
        loss_ce = F.cross_entropy(train.logits(layers[:, -1], self.class_layers[:, -1]), labels)
        g_ce = torch.autograd.grad(self.scaler.scale(loss_ce), self.tuned, retain_graph=True)
        self.optimizer.zero_grad()
        self.scaler.scale(loss_ce + self.config.beta * loss_vtt).backward()
        g_comb = [p.grad for p in self.tuned if p.grad is not None]
        return loss_ce.detach(), loss_vtt.detach(), list(g_ce), g_comb

    def project(self, g_ce: list[Tensor], g_comb: list[Tensor]) -> Tensor:
        """Eq. 16 and 17, in place. Returns the cosines."""
        cosines = []
        for ce, comb in zip(g_ce, g_comb, strict=True):
            dot, length = (ce * comb).sum(), ce.norm().clamp_min(1e-15)
            cosines.append(dot / length / comb.norm().clamp_min(1e-15))
            comb -= dot.clamp(max=0) / length**2 * ce
        return torch.stack(cosines)

    def steps(self, pixels: Tensor, labels: Tensor, count: int) -> None:
        for _ in range(count):
            self.project(*self.gradients(pixels, labels)[2:]).mean().item()  # what the stop rule reads
            self.scaler.step(self.optimizer)
            self.scaler.update()
