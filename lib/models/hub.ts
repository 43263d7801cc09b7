import type { Dispatcher, Response } from "undici";
import { z } from "zod";
import { LlamaloopError, messageOf } from "../errors.js";

export interface HubFile {
  path: string;
  size: number;
  /** SHA-256 of a large file, or git's SHA-1 of a small one. It also names the cached blob. */
  digest: string;
  url: string;
}

export interface HubListing {
  repo: string;
  commit: string;
  files: HubFile[];
}

// These become parts of paths, so they are checked.
const hash = z.string().regex(/^([0-9a-f]{40}|[0-9a-f]{64})$/);
const Revision = z.object({ sha: hash });
const Tree = z.array(
  z.object({
    type: z.string(),
    path: z.string().refine((path) => !/(^|[/\\])\.\.([/\\]|$)/.test(path)),
    size: z.number(),
    oid: hash,
    lfs: z.object({ oid: hash }).optional(),
  }),
);

function endpoint(): string {
  return (process.env.HF_ENDPOINT || "https://huggingface.co").replace(/\/+$/, "");
}

let dispatcher: Dispatcher | undefined;

/** A successful reply from the hub. `fetch` drops the token when a redirect leaves the hub's origin. */
export async function hubGet(
  url: string,
  signal?: AbortSignal,
  headers: Record<string, string> = {},
): Promise<Response> {
  const { fetch, EnvHttpProxyAgent } = await import("undici");
  dispatcher ??= new EnvHttpProxyAgent({ bodyTimeout: 60_000 });
  const token = process.env.HF_TOKEN?.trim();
  const response = await fetch(url, {
    dispatcher,
    signal,
    headers: { ...headers, ...(token && { authorization: `Bearer ${token}` }) },
  }).catch((cause: Error) => {
    signal?.throwIfAborted();
    const reason = messageOf(cause.cause ?? cause);
    throw new LlamaloopError("download_failed", `cannot reach ${new URL(url).host}: ${reason}`, { cause });
  });
  if (response.ok) return response;
  await response.body?.cancel();
  const isRefusal = [401, 403, 404, 451].includes(response.status);
  const advice = isRefusal ? "; check the name, and set HF_TOKEN if the model is private or gated" : "";
  throw new LlamaloopError(
    isRefusal ? "hub_refused" : "download_failed",
    `the hub answered ${response.status} for ${new URL(url).pathname}${advice}`,
  );
}

async function readJson<T>(response: Response, shape: z.ZodType<T>): Promise<T> {
  const parsed = shape.safeParse(await response.json().catch(() => undefined));
  if (parsed.success) return parsed.data;
  throw new LlamaloopError("download_failed", `${response.url} did not answer with a model listing`);
}

export async function listRepository(repo: string, signal?: AbortSignal): Promise<HubListing> {
  const api = `${endpoint()}/api/models/${repo}`;
  const { sha: commit } = await readJson(await hubGet(`${api}/revision/main`, signal), Revision);
  const files: HubFile[] = [];
  for (let query: string | undefined = "?recursive=true"; query; ) {
    const page: Response = await hubGet(`${api}/tree/${commit}${query}`, signal);
    for (const { type, path, size, oid, lfs } of await readJson(page, Tree)) {
      const url = `${endpoint()}/${repo}/resolve/${commit}/${path.split("/").map(encodeURIComponent).join("/")}`;
      if (type === "file") files.push({ path, size, digest: lfs?.oid ?? oid, url });
    }
    query = /<[^>?]*(\?[^>]+)>;\s*rel="next"/.exec(page.headers.get("link") ?? "")?.[1];
  }
  return { repo, commit, files };
}
