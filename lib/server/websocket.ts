import { once } from "node:events";
import { type IncomingMessage, STATUS_CODES } from "node:http";
import type { Duplex } from "node:stream";
import { type WebSocket, WebSocketServer } from "ws";
import { type LlamaloopError, toLlamaloopError } from "../errors.js";
import { OPENAI } from "../protocols/openai/errors.js";
import type { Frame } from "../protocols/protocol.js";
import { errorHeaders } from "./http.js";
import { Pacer } from "./pacer.js";
import type { Service } from "./service.js";
import { SocketSession } from "./socket-session.js";

const SUBPROTOCOL = "llamaloop";
/** A peer that answers none of this many pings in a row is gone. */
const MISSED_PINGS = 6;

export function refuseUpgrade(socket: Duplex, error: LlamaloopError): void {
  const body = JSON.stringify(OPENAI.errorBody(error));
  const headers = {
    ...errorHeaders(error),
    "content-type": "application/json",
    "content-length": Buffer.byteLength(body),
    connection: "close",
  };
  const lines = Object.entries(headers).map(([name, value]) => `${name}: ${value}\r\n`);
  socket.on("error", () => {});
  socket.end(`HTTP/1.1 ${error.status} ${STATUS_CODES[error.status]}\r\n${lines.join("")}\r\n${body}`, () =>
    socket.destroy(),
  );
}

/** Carries the Responses protocol over WebSocket. */
export class SocketServer {
  readonly #sockets: WebSocketServer;

  constructor(private readonly service: Service) {
    this.#sockets = new WebSocketServer({
      noServer: true,
      maxPayload: service.maxBodyBytes,
      // Never the one that holds the key.
      handleProtocols: (offered) => offered.has(SUBPROTOCOL) && SUBPROTOCOL,
    });
  }

  /** For an HTTP server's `upgrade` event. */
  readonly upgrade = (request: IncomingMessage, socket: Duplex, head: Buffer): void => {
    const { service } = this;
    try {
      service.access.checkSource(request);
      const scope = service.access.scopeOf(request);
      service.checkReady();
      this.#sockets.handleUpgrade(request, socket, head, (peer) => this.#serve(peer, socket, scope));
    } catch (error) {
      refuseUpgrade(socket, toLlamaloopError(error));
    }
  };

  close(): void {
    for (const peer of this.#sockets.clients) peer.close(1001, "the server is shutting down");
  }

  #serve(peer: WebSocket, socket: Duplex, scope: string): void {
    const pacer = new Pacer((texts) => {
      socket.cork();
      for (const text of texts) peer.send(text);
      socket.uncork();
    });
    const send = (frames: Frame[], signal?: AbortSignal, canWait = false): Promise<void> | undefined => {
      pacer.push(
        frames.map((frame) => JSON.stringify(frame)),
        !canWait,
      );
      if (!socket.writableNeedDrain) return undefined;
      // A peer that does not read gets no more requests read either, so unsent bytes stay bounded.
      peer.pause();
      return signal && once(socket, "drain", { signal }).then(() => {});
    };
    let unread = 0;
    const resume = (): void => {
      if (unread === 0 && !socket.writableNeedDrain) peer.resume();
    };
    socket.setMaxListeners(0).on("drain", resume);
    const session = new SocketSession(this.service, scope, send);

    let missed = 0;
    const pings = setInterval(
      () => (missed++ < MISSED_PINGS ? peer.ping() : peer.terminate()),
      this.service.heartbeatMs,
    ).unref();
    peer.on("pong", () => {
      missed = 0;
    });
    peer.on("message", async (data: Buffer) => {
      // Frames must not pile up behind one that takes long to read.
      if (++unread > 1) peer.pause();
      await session.receive(data);
      unread--;
      resume();
    });
    // A protocol error closes the connection by itself.
    peer.on("error", () => {});
    peer.on("close", () => {
      clearInterval(pings);
      session.close();
    });
  }
}
