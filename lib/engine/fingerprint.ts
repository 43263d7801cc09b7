import { createHash } from "node:crypto";
import { open } from "node:fs/promises";

const sha256 = (data: string | Buffer): string => createHash("sha256").update(data).digest("hex");

/** Changes when the file is replaced, without reading gigabytes. */
export async function modelFingerprint(path: string): Promise<string> {
  const file = await open(path);
  try {
    const { size, mtimeMs } = await file.stat();
    const sample = Buffer.alloc(1 << 16);
    await file.read(sample, 0, sample.length, Math.max(0, size - sample.length));
    return sha256(`${size} ${mtimeMs} ${sha256(sample)}`).slice(0, 32);
  } finally {
    await file.close();
  }
}
