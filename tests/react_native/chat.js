// node chat.js CONFIG SCRIPT: the package's own chat session, on a runner that says the script's pieces.
// Prints what the runner holds as each reply starts, and what the app is shown.
import { register } from 'node:module';

const [tokenizerConfigPath, script] = process.argv.slice(2);
const { questions, pieces, options } = JSON.parse(script);
const prompts = [];
let held = '';
let shown = '';

const runner = {
  prefill: (text) => (held += text),
  generate: (text, config, say) => {
    prompts.push((held += text));
    pieces.forEach((piece) => say(piece));
  },
  getKVCacheState: () => ({ pos: held.length }),
  reset: (position = 0) => (held = held.slice(0, position)),
  dispose: () => {},
};
globalThis.__rnexecutorch_jsi__ = { llm: { createLLMRunner: () => runner } };
register('./without_a_phone.js', import.meta.url);
const { createLLMChatSession } = await import(
  './node_modules/react-native-executorch/lib/module/extensions/llm/tasks/llmChatSession.js'
);

const session = await createLLMChatSession({ tokenizerConfigPath }, options);
for (const question of questions) await session.sendMessage(question, (piece) => (shown += piece));
console.log(JSON.stringify({ prompts, shown }));
