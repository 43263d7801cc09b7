import { createHash } from "node:crypto";
import { createReadStream, createWriteStream, existsSync } from "node:fs";
import { rename, rm, stat } from "node:fs/promises";
import { pipeline } from "node:stream/promises";
import { setTimeout as sleep } from "node:timers/promises";
import { LlamaloopError, messageOf } from "../errors.js";
import { type HubFile, hubGet } from "./hub.js";
import { exclusively } from "./lock.js";
import type { FetchOptions } from "./progress.js";

/** Attempts in a row that add no bytes. One that does add some starts the count again. */
const FRUITLESS_ATTEMPTS = 4;
const RETRY_MS = 200;
const DISK_FAULTS = new Set(["ENOSPC", "EDQUOT", "EFBIG", "EROFS", "EACCES", "EIO"]);

function sizeOf(path: string): Promise<number> {
  return stat(path).then(
    ({ size }) => size,
    () => 0,
  );
}

async function hasDigest(path: string, { digest, size }: HubFile): Promise<boolean> {
  const hash = digest.length === 64 ? createHash("sha256") : createHash("sha1").update(`blob ${size}\0`);
  for await (const chunk of createReadStream(path, { highWaterMark: 1 << 20 })) hash.update(chunk);
  return hash.digest("hex") === digest;
}

async function appendRest(
  file: HubFile,
  partial: string,
  have: number,
  options: FetchOptions,
): Promise<void> {
  const response = await hubGet(file.url, options.signal, have > 0 ? { range: `bytes=${have}-` } : {});
  const isRange = response.status === 206;
  const fault = response.headers.get("content-type")?.includes("text/html")
    ? "the host sent a web page instead of the file"
    : isRange && !response.headers.get("content-range")?.startsWith(`bytes ${have}-`)
      ? "the host sent the wrong part of the file"
      : undefined;
  if (fault || !response.body) {
    await response.body?.cancel();
    throw new Error(fault ?? "the host sent no content");
  }
  // A host that ignores the range sends everything again; what we have is skipped.
  let position = isRange ? have : 0;
  await pipeline(
    response.body,
    async function* (chunks: AsyncIterable<Uint8Array>) {
      for await (const chunk of chunks) {
        const fresh = chunk.subarray(Math.max(0, have - position));
        position += chunk.length;
        if (position > file.size) throw new Error("the host sent more bytes than the file has");
        yield fresh;
        const completed = Math.max(position, have);
        options.onProgress?.({
          stage: "download",
          name: file.path,
          completed,
          total: file.size,
          digest: file.digest,
        });
      }
    },
    createWriteStream(partial, { flags: "a" }),
  );
  if (position < file.size) throw new Error("the connection closed early");
}

async function fill(file: HubFile, partial: string, options: FetchOptions): Promise<void> {
  for (let fruitless = 0; !existsSync(partial) || (await sizeOf(partial)) < file.size; ) {
    const have = await sizeOf(partial);
    try {
      await appendRest(file, partial, have, options);
    } catch (cause) {
      options.signal?.throwIfAborted();
      if (cause instanceof LlamaloopError && cause.code === "hub_refused") throw cause;
      fruitless = (await sizeOf(partial)) > have ? 0 : fruitless + 1;
      if (fruitless === FRUITLESS_ATTEMPTS || DISK_FAULTS.has((cause as NodeJS.ErrnoException).code ?? "")) {
        throw new LlamaloopError("download_failed", `cannot download ${file.path}: ${messageOf(cause)}`, {
          cause,
        });
      }
      await sleep(RETRY_MS * 2 ** fruitless, undefined, { signal: options.signal });
    }
  }
}

/** Puts `file` at `target`, resuming an earlier attempt. Returns false if it was there already. */
export function download(file: HubFile, target: string, options: FetchOptions): Promise<boolean> {
  const partial = `${target}.llamaloop-partial`;
  return exclusively(target, options.signal, async () => {
    if (existsSync(target) && (await sizeOf(target)) === file.size) return false;
    // Wrong bytes may come from an earlier attempt, so they get one fresh start.
    for (let attempt = 0; attempt < 2; attempt++) {
      await fill(file, partial, options);
      if (await hasDigest(partial, file)) return rename(partial, target).then(() => true);
      await rm(partial);
    }
    throw new LlamaloopError(
      "download_failed",
      `cannot download ${file.path}: its hash is not the one listed`,
    );
  });
}
