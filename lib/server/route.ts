import { promisify } from "node:util";
import express, { type Request, type RequestHandler, type Response } from "express";
import { LlamaloopError, messageOf, toLlamaloopError } from "../errors.js";
import { isObject } from "../json.js";
import { parseBody } from "../protocols/fields.js";
import type { Protocol, Translation } from "../protocols/protocol.js";
import { requestId, sendError, sendJson, sendReply } from "./http.js";
import type { Call, Service } from "./service.js";

export interface Exchange {
  call: Call;
  /** Parsed JSON, whatever the content type says: `curl -d` calls it a form. */
  body: unknown;
  request: Request;
  response: Response;
}

/** Gives the JSON object to send, or nothing if it has answered by itself. */
type Handler = (exchange: Exchange) => unknown;

function allowOrigin(request: Request, response: Response): void {
  response.vary("origin");
  const { origin } = request.headers;
  if (origin)
    response.set({
      "access-control-allow-origin": origin,
      "access-control-expose-headers": "x-request-id, request-id, retry-after",
    });
}

/** Makes Express handlers that check access, read the body, and spell errors in one protocol. */
export class Routes {
  readonly #readBytes: (request: Request, response: Response) => Promise<unknown>;

  constructor(
    readonly service: Service,
    private readonly protocol: Protocol,
  ) {
    this.#readBytes = promisify(express.raw({ type: () => true, limit: service.maxBodyBytes }));
  }

  /** "open" needs no key; "keyed" does; "ready" also needs the models. */
  handle(handler: Handler, needs: "open" | "keyed" | "ready" = "ready"): RequestHandler {
    const { service, protocol } = this;
    return async (request, response) => {
      const call: Call = { id: requestId(request), protocol, scope: "", controller: new AbortController() };
      response.set({ "x-request-id": call.id, "request-id": call.id, "x-content-type-options": "nosniff" });
      response.once("close", () => response.writableFinished || call.controller.abort());
      try {
        service.access.checkSource(request);
        allowOrigin(request, response);
        if (needs !== "open") call.scope = service.access.scopeOf(request);
        if (needs === "ready") service.checkReady();
        const result = await handler({ call, body: await this.#body(request, response), request, response });
        if (isObject(result)) sendJson(response, result);
      } catch (cause) {
        const error = toLlamaloopError(cause);
        service.record(call, error);
        sendError(response, protocol, error);
      }
    };
  }

  reply(translate: (body: unknown) => Translation): RequestHandler {
    return this.handle(({ call, body, response }) =>
      sendReply(this.service, call, translate(body), response),
    );
  }

  async #body(request: Request, response: Response): Promise<unknown> {
    await this.#readBytes(request, response).catch((cause) => {
      if (cause.status !== 413)
        throw new LlamaloopError("invalid_request", `body: ${messageOf(cause)}`, { param: "body" });
      throw new LlamaloopError(
        "request_too_large",
        `body: the limit is ${this.service.maxBodyBytes / 2 ** 20} MiB`,
        { param: "body" },
      );
    });
    // An app that mounts the router may have parsed the body already.
    if (!Buffer.isBuffer(request.body)) return request.body;
    return request.body.length > 0 ? parseBody(request.body) : undefined;
  }
}
