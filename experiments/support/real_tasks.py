"""Tasks with a real concept behind them, which a trace's verdict should support.

They are model-written, and played no part in the verdict's rules. Each has six to twelve cue
words for each value, in twelve or more frames. A list is written with commas.
"""

from typing import Any

import geoprobe as gp
from geoprobe.data.tasks.task import Task

_SAID = "I think,She said,We know,He wrote,They say,It is clear,You know,I heard"
_WHO = "She,He,The girl,The man,My friend,The boy,Her father,Our guest"
_WHEN = "yesterday,today,again,last night,at noon,this morning"
_PLACE = "in the park,by the river,near the school,at the gate,on the hill,in the village"

# The template; for each answer its cue words; and the lists of the other variables.
_TASKS: dict[str, tuple[str, dict[str, str], dict[str, str]]] = {
    "irregular plurals": (
        "The {age} {cue} {place}",
        {"is": "man,woman,child,mouse,person,goose", "are": "men,women,children,mice,people,geese"},
        {"age": "old,young,little,other", "place": _PLACE},
    ),
    "counting words": (
        "{who} {got} {cue} new",
        {
            "book": "one,a,another,each,every,this",
            "books": "two,three,several,many,these,five,ten,those",
        },
        {"who": _WHO, "got": "bought,read,ordered"},
    ),
    "titles": (
        "{cue} {name} {verb} that",
        {
            "he": "Mr,Sir,Lord,King,Prince,Father,Uncle,Brother",
            "she": "Mrs,Lady,Queen,Princess,Mother,Aunt,Sister,Miss",
        },
        {"name": "Taylor,Morgan,Lee,Parker,Grey", "verb": "said,claimed,admitted,knew"},
    ),
    "possessives": (
        "The {cue} {adverb} {verb}",
        {
            "his": "actor,waiter,monk,businessman,groom,emperor",
            "her": "actress,waitress,nun,businesswoman,bride,empress",
        },
        {"adverb": "slowly,then,quickly,just", "verb": "shook,raised,lost,closed,changed"},
    ),
    "who or which": (
        "{who} {verb} the {cue},",
        {
            "who": "doctor,teacher,farmer,priest,lawyer,nurse,pilot,mayor,clerk,guard",
            "which": "bridge,letter,engine,tower,report,museum,ship,machine,statue,road",
        },
        {"who": _WHO, "verb": "saw,found,described"},
    ),
    "praise": (
        "The {thing} was {cue}, and {who}",
        {
            "loved": "wonderful,excellent,superb,delightful,fantastic,brilliant,lovely",
            "hated": "terrible,awful,horrible,dreadful,boring,disgusting,lousy",
        },
        {"thing": "film,meal,book,hotel,show", "who": "I,we,everyone,they"},
    ),
    "French or German cities": (
        "{said} that {cue} is a {kind} in",
        {
            "France": "Paris,Lyon,Marseille,Toulouse,Bordeaux,Nantes",
            "Germany": "Berlin,Munich,Hamburg,Frankfurt,Dresden,Stuttgart",
        },
        {"said": _SAID, "kind": "city,town,place"},
    ),
    "continents": (
        "{said} that {cue} is a {size} country in",
        {
            "Africa": "Kenya,Nigeria,Ghana,Uganda,Zambia,Senegal",
            "Europe": "Austria,Belgium,Poland,Denmark,Portugal,Hungary",
            "Asia": "Thailand,Vietnam,Nepal,Cambodia,Malaysia,Mongolia",
        },
        {"said": _SAID, "size": "small,large,lovely"},
    ),
    "food or drink": (
        "{who} {took} the {cue} and",
        {
            "ate": "sandwich,apple,cake,pizza,bread,banana,cookie,burger",
            "drank": "coffee,beer,wine,juice,tea,water,milk,whiskey",
        },
        {"who": _WHO, "took": "took,grabbed,ordered"},
    ),
    "days or months": (
        "{said} that {cue} is the {best}",
        {
            "day": "Monday,Tuesday,Wednesday,Thursday,Friday,Saturday,Sunday",
            "month": "January,February,April,July,September,October,November",
        },
        {"said": _SAID, "best": "best,worst,busiest"},
    ),
    "comparatives": (
        "The {thing} {was} {cue}",
        {
            "than": "bigger,smaller,older,cheaper,longer,darker,heavier,cleaner,wider",
            "and": "big,small,old,cheap,long,dark,heavy,clean,wide",
        },
        {"thing": "room,car,house,table,road,boat", "was": "was,is,seemed,looked"},
    ),
    "to or that": (
        "The {person} {adverb} {cue}",
        {
            "to": "wanted,tried,refused,managed,failed,attempted,intended,began",
            "that": "argued,noted,believed,realized,explained,suggested,insisted,concluded",
        },
        {"person": "judge,coach,author,mayor,witness", "adverb": "also,then,later,never"},
    ),
    "companies or people": (
        "{cue} {verb} {when} that",
        {
            "it": "Google,Microsoft,Toyota,Boeing,Amazon,Intel,Sony,Nike,Samsung,Netflix,IBM,Uber",
            "he": "Obama,Putin,Trump,Romney,Cameron,Sanders,Biden,Bush,Blair,Cruz,Kerry,Rubio",
        },
        {"verb": "said,announced,confirmed", "when": _WHEN},
    ),
    "much or many": (
        "{who} {needed} {cue}, but how",
        {
            "much": "money,water,time,sugar,oil,food",
            "many": "chairs,tickets,books,workers,eggs,cars",
        },
        {"who": _WHO, "needed": "needed,wanted,had"},
    ),
    "birds or fish": (
        "{said} that the {cue} is a {kind} of",
        {
            "bird": "eagle,owl,sparrow,pigeon,crow,hawk,parrot",
            "fish": "salmon,trout,tuna,cod,carp,bass,herring",
        },
        {"said": _SAID, "kind": "kind,type,species"},
    ),
    "instruments or tools": (
        "{who} {took} the {cue} and began to",
        {
            "play": "guitar,violin,flute,trumpet,banjo,harp",
            "cut": "knife,saw,scissors,axe,blade,razor",
        },
        {"who": _WHO, "took": "took,grabbed,picked up"},
    ),
    "clothes or vehicles": (
        "{who} {bought} a {cue} and",
        {
            "wore": "hat,jacket,shirt,dress,coat,scarf,sweater,suit",
            "drove": "car,truck,van,jeep,tractor,bus,sedan,pickup",
        },
        {"who": _WHO, "bought": "bought,borrowed,stole"},
    ),
    "worship": (
        "The {age} {cue} {went} to the",
        {
            "church": "priest,pastor,bishop,Christian,Catholic,nun",
            "mosque": "imam,Muslim,cleric,sheikh,caliph,sultan",
        },
        {"age": "old,young,local,devout", "went": "went,walked,returned,came"},
    ),
    "past or future": (
        "{cue}, the {group} {place}",
        {
            "was": "Yesterday,Earlier,Previously,Originally,Formerly,Initially",
            "will": "Tomorrow,Soon,Tonight,Hopefully,Someday,Next",
        },
        {"group": "team,school,shop,band", "place": _PLACE},
    ),
    "hot or cold": (
        "{said} that the {cue} was {very}",
        {
            "hot": "fire,oven,sun,stove,desert,flame,furnace,lava",
            "cold": "ice,snow,winter,freezer,frost,fridge,glacier,blizzard",
        },
        {"said": _SAID, "very": "very,too,extremely"},
    ),
}

NAMES = tuple(_TASKS)


def real(name: str, pairs: int) -> Task:
    """The task of this name, with each pair in both directions. Each answer is a value."""
    template, cues, others = _TASKS[name]
    variables: dict[str, Any] = {key: words.split(",") for key, words in others.items()}
    variables["cue"] = {answer: words.split(",") for answer, words in cues.items()}
    labels = {answer: [answer] for answer in cues}
    entry = {"templates": [template], "label": "cue", "labels": labels, "variables": variables}
    return gp.load_task(entry, pairs=pairs)
