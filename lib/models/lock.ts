import { mkdir } from "node:fs/promises";
import { dirname } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

const POLL_MS = 250;

/** Runs `work` while no other process works on `path`. The lock of a killed process expires. */
export async function exclusively<T>(
  path: string,
  signal: AbortSignal | undefined,
  work: () => Promise<T>,
): Promise<T> {
  const { lock } = (await import("proper-lockfile")).default;
  await mkdir(dirname(path), { recursive: true });
  for (;;) {
    // Whatever is made under a lock is checked or renamed into place, so losing one is harmless.
    const options = { realpath: false, lockfilePath: `${path}.llamaloop-lock`, onCompromised: () => {} };
    const release = await lock(path, options).catch((error: NodeJS.ErrnoException) => {
      if (error.code !== "ELOCKED") throw error;
    });
    if (release) return work().finally(() => release().catch(() => {}));
    await sleep(POLL_MS, undefined, { signal });
  }
}
