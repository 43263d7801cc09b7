export type { Usage } from "./chat/types.js";
export * from "./client/types.js";
export { type ErrorCode, LlamaloopError } from "./errors.js";
export { type LoadOptions, load, type Model } from "./model.js";
export type { ModelCard } from "./models/card.js";
export type { Progress } from "./models/progress.js";
