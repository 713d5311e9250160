"""Trains a small U-Net to predict noise, with accelerate's mixed precision, and then samples from it."""

import torch
from accelerate import Accelerator
from diffusers import DDIMPipeline, DDPMScheduler, UNet2DModel

accelerator = Accelerator(mixed_precision="fp16")
model = UNet2DModel(
    sample_size=64,
    layers_per_block=1,
    block_out_channels=(128, 256),
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
)
scheduler = DDPMScheduler()
data = torch.utils.data.DataLoader(torch.rand(48, 3, 64, 64), 16)
model, optimizer, data = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), data)
for images in data:
    noise, times = torch.randn_like(images), torch.randint(1000, (len(images),), device=images.device)
    loss = torch.nn.functional.mse_loss(model(scheduler.add_noise(images, noise, times), times).sample, noise)
    accelerator.backward(loss)
    accelerator.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item())
DDIMPipeline(accelerator.unwrap_model(model), scheduler)(batch_size=4, num_inference_steps=2).images[0].save("one.png")
