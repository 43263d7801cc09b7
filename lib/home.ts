import { randomUUID } from "node:crypto";
import { mkdir, rename, rm } from "node:fs/promises";
import { homedir } from "node:os";
import { dirname, join, resolve } from "node:path";

/** A path in the folder that holds everything we write, downloads aside. */
export function inHome(...parts: string[]): string {
  return resolve(process.env.LLAMALOOP_HOME || join(homedir(), ".llamaloop"), ...parts);
}

/** Lets `write` fill a temporary file, then renames it, so that `path` is whole or absent. */
export async function writeWhole(
  path: string,
  write: (temporary: string) => Promise<void>,
  temporary = `${path}.${randomUUID()}.partial`,
): Promise<void> {
  await mkdir(dirname(path), { recursive: true, mode: 0o700 });
  try {
    await write(temporary);
    await rename(temporary, path);
  } finally {
    await rm(temporary, { force: true });
  }
}
