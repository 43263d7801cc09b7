import { existsSync } from "node:fs";
import { link, mkdir, rm, symlink, writeFile } from "node:fs/promises";
import { homedir } from "node:os";
import { dirname, join, relative, resolve } from "node:path";
import { download } from "./download.js";
import type { HubFile, HubListing } from "./hub.js";
import type { FetchOptions } from "./progress.js";

/** A repository's folder in the cache that Hugging Face's own tools use. */
function repositoryFolder(repo: string): string {
  const { HF_HUB_CACHE, HF_HOME, XDG_CACHE_HOME } = process.env;
  const home = HF_HOME || join(XDG_CACHE_HOME || join(homedir(), ".cache"), "huggingface");
  return resolve(HF_HUB_CACHE || join(home, "hub"), `models--${repo.replace("/", "--")}`);
}

export interface CachedFiles {
  folder: string;
  /** What this call added to the cache. Files that another program put there are not ours to delete. */
  created: string[];
  used: string[];
}

export async function cacheFiles(
  listing: HubListing,
  files: HubFile[],
  options: FetchOptions,
): Promise<CachedFiles> {
  const root = repositoryFolder(listing.repo);
  const folder = join(root, "snapshots", listing.commit);
  const created: string[] = [];
  const used: string[] = [];
  for (const file of files) {
    const blob = join(root, "blobs", file.digest);
    const name = join(folder, file.path);
    used.push(blob, name);
    if (await download(file, blob, options)) created.push(blob);
    if (existsSync(name)) continue;
    await mkdir(dirname(name), { recursive: true });
    await rm(name, { force: true });
    // Windows allows symbolic links only to some users.
    const linking =
      process.platform === "win32" ? link(blob, name) : symlink(relative(dirname(name), blob), name);
    await linking.catch((error: NodeJS.ErrnoException) => {
      if (error.code !== "EEXIST") throw error;
    });
    created.push(name);
  }
  await mkdir(join(root, "refs"), { recursive: true });
  await writeFile(join(root, "refs", "main"), listing.commit);
  return { folder, created, used };
}
