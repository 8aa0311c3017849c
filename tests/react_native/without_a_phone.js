// Node's hook for imports. It stands in for the two native packages that the chat session imports.
const STAND_INS = {
  'react-native-worklets': `
    export const createWorkletRuntime = () => null;
    export const runOnRuntimeAsync = async (runtime, call, ...inputs) => call(...inputs);
    export const scheduleOnRN = (call, ...inputs) => call(...inputs);`,
  'react-native-blob-util': `
    import fs from 'node:fs/promises';
    export default { fs };`,
};

export function resolve(name, context, next) {
  return next(name in STAND_INS ? `data:text/javascript,${encodeURIComponent(STAND_INS[name])}` : name, context);
}
