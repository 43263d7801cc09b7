import { existsSync, statSync } from "node:fs";
import { link, mkdir, readdir, readFile, rm, symlink, writeFile } from "node:fs/promises";
import { dirname, join, relative, sep } from "node:path";
import { download } from "./download.js";
import type { HubFile, HubListing } from "./hub.js";
import { hubCache } from "./hub-settings.js";
import type { FetchOptions } from "./progress.js";
import { isModelFile, quantizationIn } from "./projector.js";

/** A repository's folder in the cache that Hugging Face's own tools use. */
function repositoryFolder(repo: string): string {
  return join(hubCache(), `models--${repo.replace("/", "--")}`);
}

/** What any program has cached of a repository. */
export async function listCached(repo: string): Promise<HubListing | undefined> {
  const root = repositoryFolder(repo);
  const commit = (await readFile(join(root, "refs", "main"), "utf8").catch(() => "")).trim();
  const folder = join(root, "snapshots", commit);
  if (!/^[0-9a-f]+$/.test(commit) || !existsSync(folder)) return undefined;
  const files = (await readdir(folder, { recursive: true })).flatMap((name) => {
    const found = statSync(join(folder, name), { throwIfNoEntry: false });
    return found?.isFile() ? { path: name.replaceAll(sep, "/"), size: found.size, digest: "", url: "" } : [];
  });
  return { repo, commit, files, isCached: true };
}

/** The GGUF models that any program has cached, each under a name that loads it. */
export async function listCachedModels(): Promise<{ name: string; path: string }[]> {
  const models = [];
  for (const entry of (await readdir(hubCache()).catch(() => [])).sort()) {
    const repo = /^models--(.+)/.exec(entry)?.[1]?.replace("--", "/");
    const listing = repo ? await listCached(repo) : undefined;
    for (const file of listing?.files ?? []) {
      if (!listing || !isModelFile(file.path) || /-(?!00001)\d{5}-of-\d{5}\./.test(file.path)) continue;
      const name = [listing.repo, quantizationIn(file.path)].filter(Boolean).join(":");
      models.push({
        name,
        path: join(repositoryFolder(listing.repo), "snapshots", listing.commit, file.path),
      });
    }
  }
  return models;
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
  if (listing.isCached) return { folder, created, used };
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
