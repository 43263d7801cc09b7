import type { Tool, ToolChoice } from "../chat/types.js";
import { unsupportedField } from "../errors.js";

/** A tool that the vendor's servers run, or whose schema only the vendor's models know. */
export interface HostedTool {
  hosted: string;
  name?: string | undefined;
}

export type DeferrableTool = Tool & { isDeferred?: boolean | undefined };

/**
 * The tools that the prompt starts with. Hosted ones are left out, since agents list them by habit and work
 * without them. Deferred ones wait for the client's search; where we would have to search, all are shown.
 */
export function listedTools<Own extends DeferrableTool>(
  declared: (Own | HostedTool)[] = [],
  choice?: ToolChoice,
): Own[] {
  const own = declared.filter((tool): tool is Own => !("hosted" in tool));
  const hosted = declared.filter((tool) => "hosted" in tool);
  const isNamed = ({ name = "" }: { name?: string | undefined }): boolean =>
    choice?.names?.includes(name) ?? false;
  const isForced = (tool: HostedTool): boolean => isNamed(tool) && choice?.names?.length === 1;
  const needed = hosted.find((tool) => isForced(tool) || (own.length === 0 && choice?.mode !== "none"));
  if (needed) throw unsupportedField("tools", `the hosted tool ${needed.hosted} is not supported`);
  const canSearch =
    own.some(({ isDeferred }) => !isDeferred) &&
    !hosted.some((tool) => tool.hosted.startsWith("tool_search"));
  return own.filter((tool) => !(tool.isDeferred && canSearch) || isNamed(tool));
}
