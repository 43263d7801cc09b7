import { createHash } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { onTestFinished, vi } from "vitest";
import { scratchFolder } from "./files.js";

export const COMMIT = "c".repeat(40);

/**
 * A hub on loopback, with empty caches, for the length of one test. Each of `faults` answers one file
 * request in place of the hub.
 */
export async function startHub(repositories) {
  const hub = { requests: [], faults: [], listingFaults: [], isGated: false };
  const server = createServer((request, response) => {
    hub.requests.push({ url: request.url, ...request.headers });
    const [, repo, route, rest] =
      /^(?:\/api\/models)?\/([^/]+\/[^/]+)\/(revision|tree|resolve)\/\w+\/?([^?]*)/.exec(request.url);
    const files = repositories[repo];
    if (!files) return response.writeHead(403).end();
    if (route === "revision" && hub.listingFaults.length > 0) return hub.listingFaults.shift()(response);
    if (route === "revision") return response.end(JSON.stringify({ sha: COMMIT }));
    if (route === "tree") {
      const describe = ([path, bytes]) => ({
        type: "file",
        path,
        size: bytes.length,
        oid: COMMIT,
        lfs: { oid: hub.isGated ? "*".repeat(64) : createHash("sha256").update(bytes).digest("hex") },
      });
      return response.end(JSON.stringify(Object.entries(files).map(describe)));
    }
    const bytes = Buffer.from(files[decodeURIComponent(rest)]);
    if (hub.faults.length > 0) return hub.faults.shift()(response, bytes);
    const from = Number(/\d+/.exec(request.headers.range)?.[0] ?? 0);
    response.writeHead(
      from ? 206 : 200,
      from ? { "content-range": `bytes ${from}-${bytes.length - 1}/${bytes.length}` } : {},
    );
    response.end(bytes.subarray(from));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  hub.port = server.address().port;
  hub.close = () => server.close().closeAllConnections();
  hub.cache = scratchFolder();
  vi.stubEnv("HF_ENDPOINT", `http://127.0.0.1:${hub.port}`)
    .stubEnv("HF_HUB_CACHE", hub.cache)
    .stubEnv("HF_HOME", scratchFolder())
    .stubEnv("LLAMALOOP_HOME", scratchFolder());
  onTestFinished(() => {
    vi.unstubAllEnvs();
    hub.close();
  });
  return hub;
}
