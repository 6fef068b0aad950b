"""`layers` and `patches` against each library's own inner outputs, on tiny configurations."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from tau_probe import Preprocessing, TauProbeError
from tau_probe.backbones import loader
from tau_probe.runtime.torch_runner import TorchRunner

SIZES = {"hidden_size": 16, "num_hidden_layers": 6, "num_attention_heads": 2}
VIT = {"image_size": 32, "patch_size": 8, "intermediate_size": 16, **SIZES}
PATCH_BLOCKS = (1, 3, 4)
PLAIN = Preprocessing(32, 32, mean=0, std=1)


def pixels(height=32, width=32):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(0, 256, (2, height, width, 3), dtype=torch.uint8, generator=generator)


def floats(batch):
    return batch.permute(0, 3, 1, 2) / 255


def unlike_defaults(model):
    """With a final norm at its defaults, norming twice would look like norming once."""
    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.weight.data.uniform_(0.5, 1.5)
            module.bias.data.normal_(0, 0.3)
    return model.eval().requires_grad_(False)


def runner(model, **options):
    backbone = loader.from_module(model, preprocessing=PLAIN, **options)
    return backbone, TorchRunner(backbone, torch.device("cpu"), "fp32")


def joined(parts):
    return torch.cat([functional.normalize(part, dim=1) for part in parts], dim=1)


def block_outputs(blocks, call):
    seen = []
    hooks = [block.register_forward_hook(lambda _, __, out: seen.append(out)) for block in blocks]
    call()
    for hook in hooks:
        hook.remove()
    return seen


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def dinov2():
    import transformers

    model = transformers.Dinov2Model(transformers.Dinov2Config(**VIT))
    return model, model.encoder.layer, model.layernorm, 1, model


def dinov3():
    import transformers

    config = transformers.DINOv3ViTConfig(num_register_tokens=4, **VIT)
    model = transformers.DINOv3ViTModel(config)
    blocks = [m for m in model.modules() if type(m).__name__ == "DINOv3ViTLayer"]
    return model, blocks, model.norm, 5, model


def timm_vit():
    import timm

    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 6, "num_heads": 2}
    model = timm.create_model("test_vit", reg_tokens=2, **sizes)
    flexible = timm.create_model("test_vit", reg_tokens=2, dynamic_img_size=True, **sizes)
    flexible.blocks, flexible.pos_embed = model.blocks, model.pos_embed
    flexible.cls_token, flexible.reg_token = model.cls_token, model.reg_token
    flexible.patch_embed.proj = model.patch_embed.proj
    return model, model.blocks, model.norm, 3, flexible


def clip(size=32):
    import open_clip

    vision = {"image_size": size, "patch_size": 8, "layers": 6, "width": 16, "head_width": 8}
    text = {"context_length": 4, "vocab_size": 8, "width": 8, "heads": 1, "layers": 1}
    model = open_clip.CLIP(8, vision, text)

    def call(batch):
        state, sized = dict(model.state_dict()), clip(tuple(batch.shape[2:]))[0]
        open_clip.model.resize_pos_embed(state, sized)
        sized.load_state_dict(state)
        sized.visual.transformer = model.visual.transformer
        return sized.encode_image(batch)

    return model, model.visual.transformer.resblocks, model.visual.ln_post, 1, call


@pytest.mark.parametrize("build", [dinov2, dinov3, timm_vit, clip])
def test_a_vit_gives_its_normed_tokens_at_any_size(build):
    torch.manual_seed(0)
    model, blocks, norm, extra, call = build()
    backbone, run = runner(unlike_defaults(model))
    assert backbone.patch_multiple == 8
    assert set(run(pixels())) == set(backbone.spec.widths) >= {"features", "layers"}
    for size in [(32, 32), (24, 48), (48, 24)]:
        batch = pixels(*size)
        tokens = [norm(each) for each in block_outputs(blocks, lambda: call(floats(batch)))]  # noqa: B023
        parts = [p for i in (1, 3, 5) for p in (tokens[i][:, 0], tokens[i][:, extra:].mean(1))]
        patches = torch.cat([tokens[i][:, extra:] for i in PATCH_BLOCKS], dim=2)
        patches = patches.reshape(2, size[0] // 8, size[1] // 8, 48)
        found = run(batch, {"features", "layers", "patches"})
        close(found["layers"], joined(parts[:4] + parts[5:]))
        close(found["patches"], patches)
        close(found["features"], run(batch, {"features"})["features"])
        close(run(batch, {"patches"})["patches"], patches)


@pytest.mark.parametrize("build", [dinov2, timm_vit, clip])
def test_patches_alone_stop_the_network_early(build):
    model, blocks, *_ = build()
    calls = []
    blocks[5].register_forward_hook(lambda *_: calls.append(1))
    _, run = runner(model)
    calls.clear()
    assert set(run(pixels(), {"patches"})) == {"patches"}
    assert not calls
    assert "layers" not in run(pixels(), {"features"})
    assert calls


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_a_cnn_gives_its_stages(library, timm_model):
    import torchvision

    torch.manual_seed(0)
    model = timm_model if library == "timm" else torchvision.models.resnet18().eval()
    backbone = loader.from_module(model, preprocessing=Preprocessing(64, 64, mean=0, std=1))
    run, batch = TorchRunner(backbone, torch.device("cpu"), "fp32"), pixels(64, 96)
    with torch.no_grad():
        blocks = [model.layer1, model.layer2, model.layer3]
        maps = block_outputs(blocks, lambda: model(floats(batch)))
        stem = model.bn1(model.conv1(floats(batch))).relu()
    grids = [each.permute(0, 2, 3, 1) for each in (functional.avg_pool2d(maps[1], 2), maps[2])]
    patches = torch.cat([functional.layer_norm(each, each.shape[3:]) for each in grids], dim=3)
    assert backbone.patch_multiple == 32
    close(run(batch)["layers"], joined(each.mean((2, 3)) for each in [stem, *maps]))
    for wanted in ({"patches"}, {"patches", "features"}):
        close(run(batch, wanted)["patches"], patches)


def test_a_module_of_one_size_sees_its_input_stretched():
    import torchvision

    torch.manual_seed(0)
    model = unlike_defaults(torchvision.models.VisionTransformer(32, 8, 6, 2, 16, 16))
    _, run = runner(model, layer="pre_logits")
    stretched = functional.interpolate(floats(pixels(16, 24)), (32, 32), mode="bilinear")
    tokens = block_outputs(model.encoder.layers, lambda: model(stretched))
    expected = torch.cat([tokens[i][:, 1:] for i in PATCH_BLOCKS], dim=2).reshape(2, 4, 4, 48)
    close(run(pixels(16, 24), {"patches"})["patches"], expected)


def test_a_module_without_a_grid_says_so():
    backbone, run = runner(nn.Sequential(nn.Flatten(), nn.Linear(3072, 4), nn.ReLU()))
    assert "layers" not in backbone.spec.widths
    with pytest.raises(TauProbeError, match="no grid of patch features"):
        run(pixels(), {"patches"})
