// Prints what OpenAI's Node client gets, streamed and not.
const OpenAI = require("openai");

async function main(baseURL, prompt) {
  const client = new OpenAI({ baseURL, apiKey: "any", maxRetries: 0 });
  const options = { model: "m", max_tokens: 8, temperature: 0 };
  let streamed = "";
  for await (const chunk of await client.completions.create({ ...options, prompt, stream: true })) {
    streamed += chunk.choices[0].text;
  }
  const texts = [(await client.completions.create({ ...options, prompt })).choices[0].text, streamed];

  const chat = { ...options, messages: [{ role: "user", content: prompt }], logprobs: true, top_logprobs: 2, n: 2 };
  const replies = [await client.chat.completions.create(chat), await client.chat.completions.stream(chat).finalChatCompletion()];
  const choices = replies.flatMap((reply) => reply.choices);
  const counts = choices.map((choice) => choice.logprobs.content.length);
  console.log(JSON.stringify({ texts, chats: choices.map((choice) => choice.message.content), counts }));
}

main(...process.argv.slice(2));
