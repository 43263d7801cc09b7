import { open } from "node:fs/promises";
import { basename, join } from "node:path";
import { z } from "zod";
import type { SourceTensor } from "../../engine/addon.js";
import { checked, readSettings } from "./folder.js";

const LARGEST_HEADER = 100_000_000;
const Index = z.object({ weight_map: z.record(z.string(), z.string()) }).optional();
const Header = z.record(
  z.string(),
  z.object({ dtype: z.string(), shape: z.array(z.int()), data_offsets: z.tuple([z.int(), z.int()]) }),
);

/** The names of the files that hold a folder's tensors. */
export async function shardNames(folder: string): Promise<string[]> {
  const index = await readSettings(folder, "model.safetensors.index.json", Index);
  return index
    ? [...new Set(Object.values(index.weight_map).map((name) => basename(name)))]
    : ["model.safetensors"];
}

export async function listTensors(folder: string, name: string): Promise<SourceTensor[]> {
  const file = join(folder, name);
  const handle = await open(file);
  try {
    const { size } = await handle.stat();
    const length = Number((await handle.read(Buffer.alloc(8), 0, 8, 0)).buffer.readBigUInt64LE());
    if (length > Math.min(size - 8, LARGEST_HEADER)) throw new Error(`${name} is not a safetensors file`);
    const { buffer } = await handle.read(Buffer.alloc(length), 0, length, 8);
    const { __metadata__, ...entries } = JSON.parse(buffer.toString());
    return Object.entries(checked(name, Header, entries)).map(([tensor, { dtype, shape, data_offsets }]) => {
      if (8 + length + data_offsets[1] > size) throw new Error(`${name} is truncated`);
      return { name: tensor, shape, type: dtype, file, offset: 8 + length + data_offsets[0] };
    });
  } finally {
    await handle.close();
  }
}
