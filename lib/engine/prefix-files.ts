import { createHash } from "node:crypto";
import { existsSync } from "node:fs";
import { open, readdir, rm, stat, utimes, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { setImmediate as breathe } from "node:timers/promises";
import { crc32 } from "node:zlib";
import { inHome, writeWhole } from "../home.js";

const FORMAT = "llamaloop-prefix";
const VERSION = 1;
const HEADER_BYTES = 1024;
const CHECKSUM_CHUNK = 4 << 20;
const LARGEST_READ = 1 << 30;
const ABANDONED_MS = 10 * 60_000;

function sha256(data: string | NodeJS.ArrayBufferView): string {
  return createHash("sha256").update(data).digest("hex");
}

async function checksum(state: Uint8Array): Promise<number> {
  let sum = 0;
  for (let at = 0; at < state.length; at += CHECKSUM_CHUNK) {
    sum = crc32(state.subarray(at, at + CHECKSUM_CHUNK), sum);
    await breathe();
  }
  return sum;
}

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

/** Everything that a saved state is valid for. llama.cpp itself checks almost none of it. */
export interface PrefixIdentity {
  format: string;
  version: number;
  model: string;
  settings: string;
  scope: string;
  tokens: string;
}

/**
 * System-and-tools prefixes on disk. A file is a JSON header padded to 1,024 bytes, then llama.cpp's
 * state. Every failure here costs only speed: the prefix is evaluated again.
 */
export class PrefixFiles {
  readonly #folder = inHome("prefixes");
  readonly #writes = new Set<Promise<void>>();

  constructor(
    private readonly model: string,
    private readonly settings: string,
    private readonly capBytes: number,
  ) {}

  identify(scope: string, tokens: Int32Array): PrefixIdentity {
    const { model, settings } = this;
    return {
      format: FORMAT,
      version: VERSION,
      model,
      settings,
      scope: sha256(scope),
      tokens: sha256(tokens),
    };
  }

  path(identity: PrefixIdentity): string {
    return join(this.#folder, `${sha256(JSON.stringify(identity))}.prefix`);
  }

  has(identity: PrefixIdentity): boolean {
    return existsSync(this.path(identity));
  }

  /** The state, or nothing if the file is gone, damaged or foreign. */
  async read(identity: PrefixIdentity): Promise<Uint8Array> {
    const path = this.path(identity);
    try {
      const file = await open(path);
      const whole = Buffer.allocUnsafeSlow((await file.stat()).size);
      try {
        // Node aborts the process on one read of 2 GiB or more.
        for (let at = 0; at < whole.length; at += LARGEST_READ)
          await file.read(whole, at, Math.min(LARGEST_READ, whole.length - at), at);
      } finally {
        await file.close();
      }
      const state = whole.subarray(HEADER_BYTES);
      if (whole.subarray(0, HEADER_BYTES).equals(await this.#header(identity, state))) {
        await utimes(path, new Date(), new Date()).catch(() => {});
        return state;
      }
      await rm(path);
    } catch {}
    return new Uint8Array();
  }

  write(identity: PrefixIdentity, state: Uint8Array): Promise<void> {
    const writing = this.#write(identity, state)
      .catch(() => {})
      .finally(() => this.#writes.delete(writing));
    this.#writes.add(writing);
    return writing;
  }

  async flush(): Promise<void> {
    await Promise.all(this.#writes);
  }

  async #header(identity: PrefixIdentity, state: Uint8Array): Promise<Buffer> {
    const header = JSON.stringify({ ...identity, bytes: state.length, crc32: await checksum(state) });
    return Buffer.from(`${header.padEnd(HEADER_BYTES - 1)}\n`);
  }

  async #write(identity: PrefixIdentity, state: Uint8Array): Promise<void> {
    if (HEADER_BYTES + state.length > this.capBytes) return;
    const header = await this.#header(identity, state);
    await writeWhole(this.path(identity), (temporary) =>
      writeFile(temporary, [header, state], { mode: 0o600 }),
    );
    await this.#evict();
  }

  /** Deletes the least recently used files past the cap, and what killed processes left half written. */
  async #evict(): Promise<void> {
    const paths = (await readdir(this.#folder)).map((name) => join(this.#folder, name));
    const files = await Promise.all(
      paths.map(async (path) => ({ path, stats: await stat(path).catch(() => {}) })),
    );
    let total = 0;
    for (const { path, stats } of files.sort((a, b) => (b.stats?.mtimeMs ?? 0) - (a.stats?.mtimeMs ?? 0))) {
      if (!stats) continue;
      if (path.endsWith(".prefix")) total += stats.size;
      const isUnwanted = path.endsWith(".partial")
        ? Date.now() - stats.mtimeMs > ABANDONED_MS
        : path.endsWith(".prefix") && total > this.capBytes;
      if (isUnwanted) await rm(path, { force: true });
    }
  }
}
