// Draws fixtures/images, and rewrites fixtures/vision-logprobs.json from the transformers library's forward pass.
// Usage: node test/support/record-pictures.js PYTHON, where PYTHON has torch, torchvision and transformers.

import { execFileSync } from "node:child_process";
import { writeFileSync } from "node:fs";

const PROGRAM = `
import json, os, torch, transformers
from PIL import Image, ImageDraw
os.makedirs("images", exist_ok=True)

def circle(colour, size=(400, 100), ground=(255, 255, 255, 255)):
    picture = Image.new("RGBA", size, ground)
    side = min(size)
    ImageDraw.Draw(picture).ellipse((side * 0.2, side * 0.1, side, side * 0.9), fill=colour)
    return picture

red = circle("red").convert("RGB")
turned, exif = red.rotate(90, expand=True), Image.Exif()
exif[0x0112] = 6
red.save("images/red.png")
red.save("images/red.gif", save_all=True, append_images=[circle("blue").convert("RGB")])
turned.save("images/red-turned.jpg", exif=exif, quality=90)
turned.save("images/red-turned.webp", exif=exif, lossless=True)
circle("red", ground=(0, 0, 0, 0)).save("images/red-transparent.png")
circle("red", (8000, 2000)).convert("P").save("images/red-large.png", optimize=True)
circle("blue").save("images/blue.png")
circle("green", (64, 48)).save("images/small.png")
Image.new("1", (9000, 9000)).save("images/vast.png", optimize=True)

name = "HuggingFaceTB/SmolVLM-256M-Instruct"
processor = transformers.AutoProcessor.from_pretrained(name)
model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)

def record(question):
    content = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[red], return_tensors="pt")
    with torch.no_grad():
        top = model(**inputs).logits[0, -1].log_softmax(-1).topk(4)
    return {
        "by": "transformers " + transformers.__version__,
        "question": question,
        "promptTokens": inputs["input_ids"].shape[1],
        "logprobs": {processor.decode(token): round(score.item(), 4) for score, token in zip(*top)},
    }

print(json.dumps([record("What colour is the circle?"), record("What is this?")]))
`;
const cwd = new URL("../fixtures/", import.meta.url);
writeFileSync(new URL("vision-logprobs.json", cwd), execFileSync(process.argv[2], ["-c", PROGRAM], { cwd }));
