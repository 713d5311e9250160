"""Training loops in plain PyTorch. The argument names one of the functions."""

import math
import os
import sys

import torch
from small_gpt import LENGTH, Gpt, batches


def new_model(*arguments):
    with torch.device("cuda"):
        return Gpt(*arguments).bfloat16()


def train(model, *optimizers):
    optimizers = optimizers or [torch.optim.AdamW(model.parameters(), fused=True)]
    for tokens in batches(4):
        loss = model(tokens.cuda(non_blocking=True))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        print(loss.item())
        assert math.isfinite(loss.item())


def flash_attention_4():
    from flash_attn.cute import flash_attn_func

    def attend(*inputs):
        output, _ = flash_attn_func(*(each.transpose(1, 2) for each in inputs), causal=True)
        return output.transpose(1, 2)

    train(new_model(attend))


def flex_attention():
    from torch.nn.attention import flex_attention as flex

    def sliding_window(batch, head, query, key):
        return (query >= key) & (query - key < 512)

    mask, attend = (
        flex.create_block_mask(sliding_window, None, None, LENGTH, LENGTH),
        torch.compile(flex.flex_attention),
    )
    train(new_model(lambda *inputs: attend(*inputs, block_mask=mask)))


def compiled():
    train(torch.compile(new_model(), mode="reduce-overhead"))


def float8():
    from torchao.float8 import convert_to_float8_training

    train(convert_to_float8_training(new_model()))


def muon():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = new_model()
    model.blocks = torch.nn.Sequential(*map(checkpoint_wrapper, model.blocks))
    matrices = [each for each in model.blocks.parameters() if each.dim() == 2]
    others = [each for each in model.parameters() if all(each is not matrix for matrix in matrices)]
    for matrix in matrices:
        torch.nn.init.trunc_normal_(matrix, std=0.02)
    train(model, torch.optim.Muon(matrices), torch.optim.AdamW(others))


def fsdp2():
    from torch.distributed import checkpoint, fsdp

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group()
    model = new_model().float()
    for module in (*model.blocks, model):
        fsdp.fully_shard(module, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    train(model)
    checkpoint.save(model.state_dict(), checkpoint_id="saved")
    checkpoint.load(model.state_dict(), checkpoint_id="saved")
    torch.distributed.destroy_process_group()


def resnet():
    import timm

    torch.backends.cudnn.benchmark = True
    model = timm.create_model("resnet50").cuda().to(memory_format=torch.channels_last)
    average, scaler = timm.utils.ModelEmaV3(model), torch.amp.GradScaler()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    data = [(image, label) for label, image in enumerate(torch.rand(64, 3, 224, 224))]
    for _ in range(90):
        for images, labels in torch.utils.data.DataLoader(data, 16, shuffle=True, num_workers=1, pin_memory=True):
            with torch.autocast("cuda"):
                logits = model(images.cuda().to(memory_format=torch.channels_last))
                loss = torch.nn.functional.cross_entropy(logits, labels.cuda(), label_smoothing=0.1)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            average.update(model)
            print(loss.item(), scaler.get_scale(), timm.utils.accuracy(logits, labels.cuda(), (1, 5)))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
