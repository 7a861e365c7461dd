"""A dialogue with its own opening, state, counts, stop strings and grade."""

from megarl import Chat, Dialogue, Score


class KeepTalking(Dialogue):
    stop_strings = ("!",)

    def opening(self, problem):
        return [{"role": "system", "content": f"Source: {problem.source}"}, *super().opening(problem)]

    async def respond(self, chat: Chat) -> list[dict]:
        chat.state["characters"] = chat.state.get("characters", 0) + len(chat.reply)
        chat.counts["hints"] += 1
        hint = f"{len(chat.messages)} messages so far. {chat.problem.question}"
        return [] if len(chat.reply) % 3 == 0 else [{"role": "user", "content": hint}]

    async def grade(self, chat: Chat) -> Score:
        score = await self.score(chat.problem, chat.reply)
        return Score(score.reward + chat.state["characters"], score.correct, extras={"messages": len(chat.messages)})
