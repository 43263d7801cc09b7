import type { IncomingMessage, ServerResponse } from "node:http";
import type { Duplex } from "node:stream";
import type { Model } from "../model.js";
import { ModelPool } from "../models/pool.js";
import { apiRouter } from "./router.js";
import { Service, type ServiceOptions } from "./service.js";
import { SocketServer } from "./websocket.js";

export type { ServiceOptions };

export interface Api {
  /** Express middleware with the OpenAI, Anthropic and Ollama routes. Other paths pass through. */
  router(request: IncomingMessage, response: ServerResponse, next: (error?: unknown) => void): void;
  /** For the HTTP server's `upgrade` event: the Responses protocol over WebSocket. */
  upgrade(request: IncomingMessage, socket: Duplex, head: Buffer): void;
  /** Prometheus text. */
  metrics(): Promise<string>;
  /** Lets requests finish for up to `drainMs`, and closes WebSockets. The model stays open. */
  close(drainMs?: number): Promise<void>;
}

/** Serves `model` from an app of your own, which can go on using it directly. */
export function createApi(model: Model, options: ServiceOptions = {}): Api {
  const pool = new ModelPool();
  pool.share(model.core.local, model.core.model, model.info);
  const service = new Service(pool, options);
  service.state = "ready";
  const sockets = new SocketServer(service);
  return {
    router: apiRouter(service) as Api["router"],
    upgrade: sockets.upgrade,
    metrics: () => service.metrics.text(),
    async close(drainMs = 0) {
      await service.drain(drainMs);
      sockets.close();
      await pool.close();
    },
  };
}
