import type { ErrorCode, LlamaloopError } from "../../errors.js";
import type { Frame, Protocol } from "../protocol.js";

const TYPES: Partial<Record<ErrorCode, string>> = {
  context_length_exceeded: "exceed_context_size_error",
  invalid_api_key: "authentication_error",
  forbidden: "permission_error",
  queue_full: "rate_limit_error",
  unavailable: "unavailable_error",
};

export function openAiError({ code, message, status, details }: LlamaloopError): Frame {
  return {
    message,
    type: TYPES[code] ?? (status < 500 ? "invalid_request_error" : "server_error"),
    param: details.param ?? null,
    code,
    n_prompt_tokens: details.promptTokens,
    n_ctx: details.contextTokens,
  };
}

export const OPENAI: Protocol = {
  name: "openai",
  framing: "data",
  errorBody: (error) => ({ error: openAiError(error) }),
};
