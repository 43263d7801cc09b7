/** Every code that a caller can see, with the HTTP status that it is served under. */
const STATUS = {
  invalid_request: 400,
  invalid_schema: 400,
  unsupported_feature: 400,
  context_length_exceeded: 400,
  previous_response_not_found: 400,
  invalid_stream_id: 400,
  websocket_stream_limit_reached: 400,
  invalid_api_key: 401,
  forbidden: 403,
  not_found: 404,
  model_not_found: 404,
  request_too_large: 413,
  schema_violation: 422,
  queue_full: 429,
  cancelled: 499,
  model_unusable: 500,
  internal: 500,
  hub_refused: 502,
  download_failed: 502,
  connection_failed: 502,
  unavailable: 503,
  timeout: 504,
} as const;

export type ErrorCode = keyof typeof STATUS;

export interface ErrorDetails {
  /** The request field at fault. */
  param?: string;
  promptTokens?: number;
  contextTokens?: number;
  /** How often a value was sampled again before it was given up. */
  retries?: number;
  cause?: unknown;
}

/** The one error type. Each protocol spells it in its own way. */
export class LlamaloopError extends Error {
  override readonly name = "LlamaloopError";
  readonly status: number;

  constructor(
    readonly code: ErrorCode,
    message: string,
    readonly details: ErrorDetails = {},
  ) {
    super(message, details.cause === undefined ? undefined : { cause: details.cause });
    this.status = STATUS[code];
  }
}

export function isErrorCode(code: unknown): code is ErrorCode {
  return typeof code === "string" && Object.hasOwn(STATUS, code);
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

export function toLlamaloopError(error: unknown): LlamaloopError {
  if (error instanceof LlamaloopError) return error;
  const code = error instanceof Error && error.name === "AbortError" ? "cancelled" : "internal";
  return new LlamaloopError(code, messageOf(error), { cause: error });
}

export function invalidField(param: string, problem: string): LlamaloopError {
  return new LlamaloopError("invalid_request", `${param}: ${problem}`, { param });
}

export function unsupportedField(param: string, problem: string): LlamaloopError {
  return new LlamaloopError("unsupported_feature", `${param}: ${problem}`, { param });
}
