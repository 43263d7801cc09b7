// How each coding agent is pointed at a server, through variables and arguments alone.

export interface Target {
  url: string;
  model: string;
  contextTokens: number;
  apiKey: string;
}

export interface Agent {
  title: string;
  npmPackage: string;
  /** Its first prompt, a reply, and enough between them that it does not compact at every turn. */
  leastContext: number;
  settings(target: Target): { env: Record<string, string>; args: string[] };
}

/** A long prompt takes many minutes on a CPU. */
const TIMEOUT_MS = 3_600_000;
const replyTokens = ({ contextTokens }: Target): number => Math.min(16_384, Math.floor(contextTokens / 8));

const claude: Agent = {
  title: "Claude Code",
  npmPackage: "@anthropic-ai/claude-code",
  leastContext: 32_768,
  settings(target) {
    const tiers = ["FABLE", "OPUS", "SONNET", "HAIKU"].map((tier) => `ANTHROPIC_DEFAULT_${tier}_MODEL`);
    const models = ["ANTHROPIC_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL", ...tiers].map((name) => [
      name,
      target.model,
    ]);
    const route = {
      ANTHROPIC_BASE_URL: target.url,
      ...Object.fromEntries(models),
      ...Object.fromEntries(
        ["BEDROCK", "VERTEX", "FOUNDRY"].map((cloud) => [`CLAUDE_CODE_USE_${cloud}`, ""]),
      ),
    };
    return {
      env: {
        ...route,
        ANTHROPIC_AUTH_TOKEN: target.apiKey,
        ANTHROPIC_API_KEY: "",
        CLAUDE_CODE_MAX_CONTEXT_TOKENS: String(target.contextTokens),
        CLAUDE_CODE_MAX_OUTPUT_TOKENS: String(replyTokens(target)),
        API_TIMEOUT_MS: String(TIMEOUT_MS),
        CLAUDE_STREAM_IDLE_TIMEOUT_MS: String(TIMEOUT_MS),
        CLAUDE_CODE_ATTRIBUTION_HEADER: "0",
        CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1",
        ENABLE_TOOL_SEARCH: "true",
      },
      // The user's settings file outranks the environment, and may name another provider.
      args: ["--settings", JSON.stringify({ env: route })],
    };
  },
};

const codex: Agent = {
  title: "Codex",
  npmPackage: "@openai/codex",
  leastContext: 24_576,
  settings(target) {
    const provider = {
      name: "llamaloop",
      base_url: `${target.url}/v1`,
      wire_api: "responses",
      env_key: "LLAMALOOP_AGENT_KEY",
      stream_idle_timeout_ms: TIMEOUT_MS,
    };
    const config = {
      model: target.model,
      model_provider: "llamaloop",
      ...Object.fromEntries(
        Object.entries(provider).map(([key, value]) => [`model_providers.llamaloop.${key}`, value]),
      ),
      model_context_window: target.contextTokens,
      // It recovers from an overflow only while it compacts, and takes four bytes of a result for a token.
      // So it must compact before a result of one token a byte could overflow.
      model_auto_compact_token_limit: Math.floor(target.contextTokens * 0.7),
      tool_output_token_limit: Math.floor(target.contextTokens / 16),
      web_search: "disabled",
    };
    return {
      env: { LLAMALOOP_AGENT_KEY: target.apiKey },
      args: Object.entries(config).flatMap(([key, value]) => ["-c", `${key}=${JSON.stringify(value)}`]),
    };
  },
};

const opencode: Agent = {
  title: "opencode",
  npmPackage: "opencode-ai",
  leastContext: 16_384,
  settings(target) {
    const limit = { context: target.contextTokens, output: replyTokens(target) };
    const llamaloop = {
      npm: "@ai-sdk/openai-compatible",
      options: { baseURL: `${target.url}/v1`, apiKey: "{env:LLAMALOOP_AGENT_KEY}", timeout: false },
      models: { [target.model]: { tool_call: true, limit } },
    };
    const model = `llamaloop/${target.model}`;
    const config = { provider: { llamaloop }, model, small_model: model };
    return {
      env: { LLAMALOOP_AGENT_KEY: target.apiKey, OPENCODE_CONFIG_CONTENT: JSON.stringify(config) },
      args: [],
    };
  },
};

export const AGENTS = { claude, codex, opencode };
