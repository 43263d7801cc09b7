import type { GenerationRequest, SamplingOptions } from "./types.js";

/** What a model's profile, or the Ollama model that it is, says about requests that do not. */
export interface RequestDefaults {
  system?: string | undefined;
  sampling?: SamplingOptions | undefined;
  stop?: string[] | undefined;
  maxTokens?: number | undefined;
}

export function withSettings<Request extends GenerationRequest>(
  request: Request,
  defaults: RequestDefaults,
): Request {
  const given = Object.entries(request.sampling ?? {}).filter(([, value]) => value !== undefined);
  return {
    ...request,
    sampling: { ...defaults.sampling, ...Object.fromEntries(given) },
    stop: request.stop?.length ? request.stop : defaults.stop,
    maxTokens: request.maxTokens ?? defaults.maxTokens,
  };
}
