// Exports an agent span with three chat spans through the standard OTLP exporter.
// Usage: node export.js URL http|proto gzip|none
import { context, trace } from "@opentelemetry/api";
import { resourceFromAttributes } from "@opentelemetry/resources";
import { BatchSpanProcessor, TracerProvider } from "@opentelemetry/sdk-trace";

const [url, encoding, compression] = process.argv.slice(2);
const { OTLPTraceExporter } = await import(`@opentelemetry/exporter-trace-otlp-${encoding}`);
const exporter = new OTLPTraceExporter({ url, compression });
const provider = new TracerProvider({
  resource: resourceFromAttributes({
    "service.name": `node-${encoding}-${compression}`,
    "service.version": "7",
  }),
  spanProcessors: [new BatchSpanProcessor({ exporter })],
});
const tracer = provider.getTracer("my-app");

const agentSpan = tracer.startSpan("invoke_agent reply", {
  attributes: {
    "gen_ai.operation.name": "invoke_agent",
    "gen_ai.agent.name": "reply",
    "gen_ai.usage.input_tokens": 30000,
  },
});
const chatAttributes = {
  "gen_ai.operation.name": "chat",
  "gen_ai.provider.name": "anthropic",
  "gen_ai.request.model": "claude-sonnet-4-5",
  "gen_ai.usage.input_tokens": 10000,
  "gen_ai.usage.cache_read.input_tokens": 8000,
  "gen_ai.usage.cache_write.input_tokens": 1000,
  "gen_ai.usage.output_tokens": 50,
};
const agentContext = trace.setSpan(context.active(), agentSpan);
for (let callIndex = 0; callIndex < 3; callIndex++) {
  tracer.startSpan("chat", { attributes: chatAttributes }, agentContext).end();
}
agentSpan.end();
await provider.forceFlush();
await provider.shutdown();
