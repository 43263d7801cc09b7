import { createHash, timingSafeEqual } from "node:crypto";
import type { IncomingMessage } from "node:http";
import { isIP } from "node:net";
import { hostname } from "node:os";
import { LlamaloopError } from "../errors.js";

export interface AccessOptions {
  /** With none, no key is asked for. */
  apiKeys?: string[] | undefined;
  /** Further origins whose pages may call the server, or "*". */
  allowOrigins?: string[] | undefined;
  /** Further names under which the server is reached, or "*". */
  allowHosts?: string[] | undefined;
}

/** A browser cannot set headers on a WebSocket, so it offers its key, in base64url, as a subprotocol. */
export const KEY_SUBPROTOCOL = "llamaloop.key.";
/** Editors and desktop apps. No web page can claim one of these. */
const APP_SCHEMES = new Set(["app:", "tauri:", "vscode-webview:", "vscode-file:"]);

const digest = (text: string): Buffer => createHash("sha256").update(text).digest();

export function isLoopback(host: string): boolean {
  return /^(localhost|.+\.localhost|\[?::1\]?)$/i.test(host) || (isIP(host) === 4 && host.startsWith("127."));
}

function offeredKeys({ headers }: IncomingMessage): string[] {
  const subprotocol = headers["sec-websocket-protocol"]
    ?.split(/\s*,\s*/)
    .find((name) => name.startsWith(KEY_SUBPROTOCOL));
  const offered = [
    /^Bearer\s+(.+)$/i.exec(headers.authorization ?? "")?.[1],
    headers["x-api-key"],
    subprotocol && Buffer.from(subprotocol.slice(KEY_SUBPROTOCOL.length), "base64url").toString(),
  ];
  return offered.filter((key) => typeof key === "string");
}

/** Who may talk to the server, for HTTP requests and WebSocket upgrades alike. */
export class Access {
  readonly #keys: Buffer[];
  readonly #origins: Set<string>;
  readonly #hosts: Set<string>;

  constructor({ apiKeys = [], allowOrigins = [], allowHosts = [] }: AccessOptions) {
    this.#keys = apiKeys.map(digest);
    this.#origins = new Set(allowOrigins.map((origin) => origin.toLowerCase().replace(/\/$/, "")));
    this.#hosts = new Set(
      [
        ...allowHosts,
        hostname(),
        `${hostname().replace(/\..*/, "")}.local`,
        "host.docker.internal",
        "host.containers.internal",
      ].map((host) => host.toLowerCase().replace(/:\d+$/, "")),
    );
  }

  /** Keeps web pages out: by their origin, and by the foreign name that a DNS rebinding leaves in Host. */
  checkSource({ headers: { host = "", origin } }: IncomingMessage): void {
    const name = host
      .toLowerCase()
      .replace(/:\d*$/, "")
      .replace(/^\[|\]$/g, "");
    if (name && !isIP(name) && !isLoopback(name) && !this.#hosts.has(name) && !this.#hosts.has("*")) {
      throw new LlamaloopError("forbidden", "this Host is not allowed; name it with --allow-host");
    }
    if (origin === undefined || this.#origins.has("*") || this.#origins.has(origin.toLowerCase())) return;
    const page = URL.parse(origin);
    if (
      page &&
      (APP_SCHEMES.has(page.protocol) || isLoopback(page.hostname) || page.host === host.toLowerCase())
    )
      return;
    throw new LlamaloopError("forbidden", "this Origin is not allowed; name it with --allow-origin");
  }

  /** The scope of the request's key: what it may share caches and stored responses with. */
  scopeOf(request: IncomingMessage): string {
    if (this.#keys.length === 0) return "";
    for (const offered of offeredKeys(request).map(digest)) {
      if (this.#keys.filter((key) => timingSafeEqual(key, offered)).length > 0)
        return offered.toString("hex");
    }
    throw new LlamaloopError(
      "invalid_api_key",
      "a valid API key is needed, as a Bearer token or in x-api-key",
    );
  }
}
