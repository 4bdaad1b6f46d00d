/** Offers the served chat models to VS Code's chat, and to other extensions. The language server carries each request. */

import { randomUUID } from "node:crypto";
import * as vscode from "vscode";
import { ProgressType } from "vscode-languageclient/node";
import type { LanguageServer } from "./language-server";
import { teamUrl } from "./settings";

interface Model {
  id: string;
  contextLength: number | null;
}
interface Chunk {
  choices?: { delta: { content?: string | null; tool_calls?: ToolCallPiece[] | null } }[];
}
interface ToolCallPiece {
  index: number;
  id?: string;
  function: { name?: string; arguments?: string };
}

const DEFAULT_CONTEXT = 8192;
const MOST_OUTPUT_TOKENS = 4096;
const BYTES_PER_TOKEN = 3;

export class ChatProvider implements vscode.LanguageModelChatProvider {
  private readonly changes = new vscode.EventEmitter<void>();
  readonly onDidChangeLanguageModelChatInformation = this.changes.event;

  constructor(private readonly server: LanguageServer) {
    let known = this.source;
    server.onDidChangeStatus(() => {
      if (this.source !== known) {
        known = this.source;
        this.changes.fire();
      }
    });
  }

  /** Empty while this machine's server has not answered, since the model picker waits for every provider. */
  private get source(): string {
    return this.server.client ? teamUrl() + (this.server.status.model ?? "") : "";
  }

  async provideLanguageModelChatInformation(
    _: vscode.PrepareLanguageModelChatModelOptions,
    token: vscode.CancellationToken,
  ): Promise<vscode.LanguageModelChatInformation[]> {
    if (!this.source) {
      return [];
    }
    const client = await this.server.running();
    return (await client.sendRequest<Model[]>("tabstop/chatModels", {}, token)).map(({ id, contextLength }) => {
      const context = contextLength ?? DEFAULT_CONTEXT;
      const maxOutputTokens = Math.min(MOST_OUTPUT_TOKENS, Math.floor(context / 4));
      const limits = { maxInputTokens: context - maxOutputTokens, maxOutputTokens };
      return { id, name: id, family: id, version: "1", ...limits, capabilities: { toolCalling: true } };
    });
  }

  async provideLanguageModelChatResponse(
    model: vscode.LanguageModelChatInformation,
    messages: readonly vscode.LanguageModelChatRequestMessage[],
    { tools = [], toolMode, modelOptions }: vscode.ProvideLanguageModelChatResponseOptions,
    progress: vscode.Progress<vscode.LanguageModelResponsePart>,
    token: vscode.CancellationToken,
  ): Promise<void> {
    const toolFields = {
      tools: tools.map(({ name, description, inputSchema }) => ({
        type: "function",
        function: { name, description, parameters: inputSchema },
      })),
      tool_choice: toolMode === vscode.LanguageModelChatToolMode.Required ? "required" : "auto",
    };
    const body = JSON.stringify({
      max_tokens: model.maxOutputTokens,
      ...modelOptions,
      model: model.id,
      messages: messages.flatMap(toOpenAi),
      ...(tools.length > 0 && toolFields),
    });
    const calls: { id: string; name: string; input: string }[] = [];
    const [client, partialResultToken] = [await this.server.running(), randomUUID()];
    const listener = client.onProgress(new ProgressType<Chunk>(), partialResultToken, (chunk) => {
      const delta = chunk.choices?.[0]?.delta;
      if (delta?.content) {
        progress.report(new vscode.LanguageModelTextPart(delta.content));
      }
      for (const { index, id = "", function: piece } of delta?.tool_calls ?? []) {
        const call = (calls[index] ??= { id, name: piece.name ?? "", input: "" });
        call.input += piece.arguments ?? "";
      }
    });
    try {
      await client.sendRequest("tabstop/chat", { body, partialResultToken }, token);
    } finally {
      listener.dispose();
    }
    for (const { id, name, input } of calls) {
      const whole = parse(input);
      if (whole) {
        progress.report(new vscode.LanguageModelToolCallPart(id, name, whole));
      }
    }
  }

  /** An estimate, since VS Code asks about every fragment of a prompt. */
  provideTokenCount(_: unknown, text: string | vscode.LanguageModelChatRequestMessage): Promise<number> {
    const counted = typeof text === "string" ? text : JSON.stringify(toOpenAi(text));
    return Promise.resolve(Math.ceil(Buffer.byteLength(counted) / BYTES_PER_TOKEN));
  }
}

/** One of VS Code's messages may hold several results of tools, and each of those is a message to the server. */
function toOpenAi({ role, content }: vscode.LanguageModelChatRequestMessage): object[] {
  const results = content
    .filter((part) => part instanceof vscode.LanguageModelToolResultPart)
    .map((part) => ({ role: "tool", tool_call_id: part.callId, content: textOf(part.content) }));
  const calls = content
    .filter((part) => part instanceof vscode.LanguageModelToolCallPart)
    .map(({ callId, name, input }) => ({
      id: callId,
      type: "function",
      function: { name, arguments: JSON.stringify(input) },
    }));
  const { User, Assistant } = vscode.LanguageModelChatMessageRole;
  // VS Code's own chat sends a system role, which the stable API does not name.
  const name =
    new Map([
      [User, "user"],
      [Assistant, "assistant"],
    ]).get(role) ?? "system";
  const message = { role: name, content: textOf(content), ...(calls.length > 0 && { tool_calls: calls }) };
  return results.length > 0 && !message.content ? results : [...results, message];
}

function textOf(parts: readonly unknown[]): string {
  return parts.map((part) => (part instanceof vscode.LanguageModelTextPart ? part.value : "")).join("");
}

/** A call that was cut off has no whole arguments. Its text has come as content. */
function parse(source: string): object | undefined {
  try {
    const value: unknown = JSON.parse(source);
    return typeof value === "object" && value !== null ? value : undefined;
  } catch {
    return undefined;
  }
}
