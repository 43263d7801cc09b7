import { once } from "node:events";
import { createServer, type Server as HttpServer, type IncomingMessage } from "node:http";
import type { AddressInfo, Socket } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import express, { type ErrorRequestHandler, type Express } from "express";
import { LlamaloopError, messageOf } from "../errors.js";
import { ANTHROPIC } from "../protocols/anthropic.js";
import { OLLAMA } from "../protocols/ollama/generate.js";
import { OPENAI } from "../protocols/openai/errors.js";
import { sendError } from "./http.js";
import { playgroundRoutes } from "./playground.js";
import { Routes } from "./route.js";
import { apiRouter } from "./router.js";
import type { Service } from "./service.js";
import { refuseUpgrade, SocketServer } from "./websocket.js";

/** Longer than a load balancer's, so that it is never the server that closes an idle connection. */
const KEEP_ALIVE_MS = 75_000;
/** For the last frames to leave before connections are cut. */
const GOODBYE_MS = 500;

export interface ListenOptions {
  port: number;
  host: string;
  maxConnections?: number | undefined;
}

/** Other servers also answer without `/v1`, and a client's base URL often has one too many. */
function usualPath(url: string): string {
  return url
    .replace(
      /^\/(?:v1\/|api\/v1\/|v2\/)*(?=(chat\/completions|completions|embeddings|models|responses|messages|rerank(ing)?)\b)/,
      "/v1/",
    )
    .replace(/^\/v1\/reranking\b/, "/v1/rerank")
    .replace(/^\/(v1|api)(?=\/api\/|\/(de)?tokenize\b)/, "");
}

function createApp(service: Service, isCrowded: () => LlamaloopError | undefined): Express {
  const routes = new Routes(service, OPENAI);
  const app = express().disable("x-powered-by").disable("etag");
  app.use((request, _, next) => {
    request.url = usualPath(request.url);
    next();
  });
  app.get(
    "/health",
    routes.handle(() => {
      service.checkReady();
      return { status: "ok" };
    }, "open"),
  );
  app.get(
    "/livez",
    routes.handle(() => ({ status: service.state }), "open"),
  );
  app.get(
    "/metrics",
    routes.handle(
      async ({ response }) =>
        void response.type(service.metrics.registry.contentType).send(await service.metrics.text()),
      "keyed",
    ),
  );
  app.use((_, response, next) => {
    const refusal = isCrowded();
    return refusal ? sendError(response.set("connection", "close"), OPENAI, refusal) : next();
  });
  // Ollama's clients look for these words before anything else.
  app.get(
    "/",
    routes.handle(({ response }) => void response.type("text").send("Ollama is running"), "open"),
  );
  app.use(apiRouter(service), playgroundRoutes(routes));

  for (const [path, protocol] of [
    ["/api", OLLAMA],
    ["/v1/messages", ANTHROPIC],
    ["/", OPENAI],
  ] as const) {
    const notFound = (): never => {
      throw new LlamaloopError("not_found", "there is no such route; the APIs are under /v1 and /api");
    };
    app.use(path, new Routes(service, protocol).handle(notFound, "open"));
  }
  // Express reports a path that it cannot decode this way.
  const onError: ErrorRequestHandler = (error, _, response, __) =>
    sendError(response, OPENAI, new LlamaloopError("invalid_request", messageOf(error)));
  return app.use(onError);
}

/**
 * Java's and curl's clients offer HTTP/2 on ordinary requests. Node has taken such a request off the
 * HTTP parser, so it is put back without the offer.
 */
function ignoreUpgrade(
  http: HttpServer,
  { method, url, httpVersion, rawHeaders, socket }: IncomingMessage,
  head: Buffer,
): void {
  const headers = rawHeaders.flatMap((name, i) =>
    i % 2 === 0 && !/^upgrade$/i.test(name) ? [`${name}: ${rawHeaders[i + 1]}\r\n`] : [],
  );
  socket.unshift(
    Buffer.concat([
      Buffer.from(`${method} ${url} HTTP/${httpVersion}\r\n${headers.join("")}\r\n`, "latin1"),
      head,
    ]),
  );
  http.emit("connection", socket);
}

/** The standalone server. Its port is open from the start; `service.state` says when it is ready. */
export class Server {
  private constructor(
    readonly service: Service,
    private readonly http: HttpServer,
    private readonly sockets: SocketServer,
  ) {}

  static async listen(
    service: Service,
    { port, host, maxConnections = 1024 }: ListenOptions,
  ): Promise<Server> {
    const connections = new Set<Socket>();
    const isCrowded = (): LlamaloopError | undefined =>
      connections.size > maxConnections
        ? new LlamaloopError("unavailable", `the limit of ${maxConnections} connections is reached`)
        : undefined;
    const http = createServer({ keepAliveTimeout: KEEP_ALIVE_MS }, createApp(service, isCrowded));
    // Those past the limit get an answer; far past it, they are dropped.
    http.maxConnections = 2 * maxConnections + 16;
    http.on("connection", (socket) => {
      if (!connections.has(socket)) connections.add(socket.once("close", () => connections.delete(socket)));
    });
    const sockets = new SocketServer(service);
    http.on("upgrade", (request, socket, head) => {
      if (request.headers.upgrade?.toLowerCase() !== "websocket") return ignoreUpgrade(http, request, head);
      const refusal = /^\/v1\/responses\/?(\?|$)/.test(usualPath(request.url ?? ""))
        ? isCrowded()
        : new LlamaloopError("not_found", "the WebSocket is at /v1/responses");
      if (refusal) refuseUpgrade(socket, refusal);
      else sockets.upgrade(request, socket, head);
    });
    await once(http.listen(port, host), "listening").catch((cause: NodeJS.ErrnoException) => {
      const reason =
        cause.code === "EADDRINUSE" ? "the port is in use; choose another with --port" : cause.message;
      throw new LlamaloopError("unavailable", `cannot listen on ${host}:${port}: ${reason}`, { cause });
    });
    return new Server(service, http, sockets);
  }

  get url(): string {
    const { address, family, port } = this.http.address() as AddressInfo;
    return `http://${family === "IPv6" ? `[${address}]` : address}:${port}`;
  }

  /** The port stays open while requests drain, so that health checks see it and move traffic away. */
  async close(drainMs = 0): Promise<void> {
    await this.service.drain(drainMs);
    await sleep(0);
    this.sockets.close();
    const closed = new Promise((resolve) => this.http.close(resolve));
    await Promise.race([closed, sleep(GOODBYE_MS, undefined, { ref: false })]);
    this.http.closeAllConnections();
    await this.service.pool.close();
  }
}
